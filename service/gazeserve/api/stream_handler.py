"""Handles one stream's WebSocket: one task receives and buffers the latest frame, another processes it."""

import asyncio
import time

from pydantic import BaseModel, TypeAdapter, ValidationError
from starlette.types import Message, Receive, Send
from websockets.frames import CloseCode

from gazeserve.errors import GazeserveError, RequestTimeout, format_validation_errors
from gazeserve.schemas.stream_messages import (
    CLOSE_CODE_BASE,
    CameraChanged,
    CameraState,
    ClientMessage,
    FrameMetadata,
    Ping,
    Pong,
    StreamError,
)
from gazeserve.serving.metrics import Metrics
from gazeserve.serving.serializers.streams import serialize_stream_frame, serialize_visitor_event
from gazeserve.serving.stream_processor import MAX_CAMERA_OUTAGE_S, ReceivedFrame, StreamProcessor

MAX_TEXT_CHARACTERS = 1000
MAX_PENDING_CONTROL_MESSAGES = 64
STALL_TIMEOUT_S = 3
IDLE_TIMEOUT_S = 600
TICK_INTERVAL_S = 1
EMPTY_FRAME_METADATA = FrameMetadata(type="frame")

_parse_client_message = TypeAdapter[FrameMetadata | Ping](ClientMessage).validate_json


async def send_message(send: Send, message: BaseModel) -> None:
    """Send `message` as a JSON text message."""
    await send({"type": "websocket.send", "text": message.model_dump_json()})


async def close_with_error(error: GazeserveError, send: Send) -> None:
    """Send `error` as a message, then close with the code 4000 plus its HTTP status."""
    await send_message(send, serialize_error(error))
    await send({"type": "websocket.close", "code": CLOSE_CODE_BASE + error.status})


def serialize_error(error: GazeserveError, frame_index: int | None = None) -> StreamError:
    """Convert `error` to a stream message. `frame_index` identifies the frame that caused it, if any."""
    return StreamError(frame=frame_index, status=error.status, detail=str(error))


class StreamHandler:
    """Connects a WebSocket to a `StreamProcessor`. Under backpressure it drops every frame but the latest."""

    def __init__(self, processor: StreamProcessor, receive: Receive, send: Send, metrics: Metrics) -> None:
        self.closed_normally = False
        """Whether the client closed the WebSocket deliberately, as opposed to losing the connection."""
        self._processor = processor
        self._receive = receive
        self._send = send
        self._metrics = metrics
        self._opened_at_s = time.perf_counter()
        self._last_frame_at_s = self._opened_at_s
        self._pending_frame: ReceivedFrame | None = None
        self._received_count = 0
        self._processed_count = 0
        self._control_messages: asyncio.Queue[BaseModel] = asyncio.Queue(MAX_PENDING_CONTROL_MESSAGES)
        self._wakeup = asyncio.Event()
        self._camera_state: CameraState = "ok"

    async def run(self) -> None:
        """Serve the stream until the client disconnects. Raises the error that should close the WebSocket."""
        loops = (self._receive_messages, self._process_frames, self._send_control_messages, self._emit_ticks)
        tasks = [asyncio.create_task(run_loop()) for run_loop in loops]
        try:
            finished_tasks, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            # Cancel repeatedly, in case a library suppresses a CancelledError.
            while cancelled_tasks := [task for task in tasks if task.cancel()]:
                await asyncio.wait(cancelled_tasks, timeout=TICK_INTERVAL_S)
            await asyncio.gather(*tasks, return_exceptions=True)
            self._metrics.silent_cameras.dec(self._camera_state != "ok")
        finished_tasks.pop().result()

    async def _receive_messages(self) -> None:
        metadata = EMPTY_FRAME_METADATA
        while (message := await self._receive())["type"] == "websocket.receive":
            if (image := message.get("bytes")) is not None:
                self._buffer_frame(image, metadata)
                metadata = EMPTY_FRAME_METADATA
                continue
            outcome = _interpret_text_message(message["text"])
            if isinstance(outcome, FrameMetadata):
                metadata = outcome
            elif not self._control_messages.full():  # a client that does not read must not block this loop
                self._control_messages.put_nowait(outcome)
        self.closed_normally = _is_normal_closure(message)

    def _buffer_frame(self, image: bytes, metadata: FrameMetadata) -> None:
        if self._pending_frame:
            self._metrics.dropped_frames.labels("superseded").inc()
        self._last_frame_at_s = time.perf_counter()
        arrival_ms = round((self._last_frame_at_s - self._opened_at_s) * 1000, 3)
        target = (metadata.target.x, metadata.target.y) if metadata.target else None
        cue = (metadata.cue.x, metadata.cue.y) if metadata.cue else None
        self._pending_frame = ReceivedFrame(
            self._received_count, image, arrival_ms, metadata.capture_ms, target, cue, metadata.crop
        )
        self._received_count += 1
        self._wakeup.set()

    async def _send_control_messages(self) -> None:
        while True:
            await send_message(self._send, await self._control_messages.get())

    async def _emit_ticks(self) -> None:
        while True:
            await asyncio.sleep(TICK_INTERVAL_S)
            self._wakeup.set()

    async def _process_frames(self) -> None:
        camera_state: CameraState
        while True:
            await self._wakeup.wait()
            await self._processor.session.refresh_context()
            self._wakeup.clear()
            if self._pending_frame:
                await self._process_pending_frame()
                camera_state = "frozen" if self._processor.clock.timing.frozen else "ok"
            else:
                camera_state = self._handle_idle_tick()
            if self._processor.events:
                await self._send_visitor_events()
            if camera_state != self._camera_state:
                await self._set_camera_state(camera_state)

    async def _process_pending_frame(self) -> None:
        frame = self._pending_frame
        assert frame
        self._pending_frame = None
        dropped_count = frame.sequence_number - self._processed_count
        self._processed_count += 1
        try:
            result = await self._processor.process_frame(frame)
            await self._send_crop_request()
            if result is None:
                self._processed_count -= 1
                self._metrics.dropped_frames.labels("crop_rejected").inc()
                return
            sample_count = await self._processor.store_calibration_sample(frame.target) if frame.target else None
        except GazeserveError as error:
            await send_message(self._send, serialize_error(error, frame.sequence_number))
            return
        response = serialize_stream_frame(self._processor, result, frame.sequence_number, dropped_count, sample_count)
        await send_message(self._send, response)
        latency_s = time.perf_counter() - self._opened_at_s - frame.arrival_ms / 1000
        self._metrics.stream_seconds.observe(latency_s)

    async def _send_crop_request(self) -> None:
        """Send it before the frame's response, on which a client sends its next frame."""
        if crop_request := self._processor.crop_request:
            self._processor.crop_request = None
            await send_message(self._send, crop_request)

    def _handle_idle_tick(self) -> CameraState:
        """Apply the timeouts that count from the last frame, and return the camera's state."""
        idle_s = time.perf_counter() - self._last_frame_at_s
        if idle_s > IDLE_TIMEOUT_S:
            raise RequestTimeout(f"No frame was received within the idle timeout of {IDLE_TIMEOUT_S} s.")
        if idle_s > MAX_CAMERA_OUTAGE_S:
            self._processor.end_visits()
        return "stalled" if idle_s > STALL_TIMEOUT_S else self._camera_state

    async def _send_visitor_events(self) -> None:
        events = self._processor.events
        self._processor.events = []
        # A client that receives `visitor_left` must find that visitor's calibration already deleted.
        await self._processor.session.wait_for_pending_resets()
        for visitor_id, event in events:
            await send_message(self._send, serialize_visitor_event(self._processor, visitor_id, event))

    async def _set_camera_state(self, state: CameraState) -> None:
        self._metrics.silent_cameras.inc((state != "ok") - (self._camera_state != "ok"))
        self._camera_state = state
        await send_message(self._send, CameraChanged(state=state))


def _interpret_text_message(text: str) -> FrameMetadata | Pong | StreamError:
    """Return the next frame's metadata, or the control message that responds to `text`."""
    if len(text) > MAX_TEXT_CHARACTERS:
        detail = (
            f"A text message may have {MAX_TEXT_CHARACTERS} characters, got {len(text)}."
            " Send frames as binary messages."
        )
        return StreamError(frame=None, status=413, detail=detail)
    try:
        message = _parse_client_message(text)
    except ValidationError as error:
        return StreamError(frame=None, status=422, detail=format_validation_errors(error.errors()))
    return message if isinstance(message, FrameMetadata) else Pong()


def _is_normal_closure(disconnect_message: Message) -> bool:
    code = disconnect_message["code"]
    if code == CloseCode.NO_STATUS_RCVD:
        # A browser's `close()` sends no code. Uvicorn reports a lost connection the same way, but without a reason.
        return "reason" in disconnect_message
    return code in (CloseCode.NORMAL_CLOSURE, CloseCode.GOING_AWAY)
