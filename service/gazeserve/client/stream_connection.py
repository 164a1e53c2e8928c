"""A stream's WebSocket connection: a receiver thread, a sender thread, and reconnection with exponential backoff."""

import math
import socket
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from ssl import SSLCertVerificationError
from time import monotonic

import httpx
from pydantic import TypeAdapter, ValidationError
from websockets import CloseCode, ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection

from gazeserve.client.frame_encoding import encode_frame
from gazeserve.client.stream_buffers import ConnectionChanged, Message, OutgoingFrame, StreamBuffers
from gazeserve.client.transport import ServiceError, iter_backoff_delays_s
from gazeserve.schemas.stream_messages import CLOSE_CODE_BASE, CropRequest, Ping, Pong, ServerMessage, StreamError

FATAL_STATUS_CODES = (401, 403, 404, 409, 413, 422)
CLOSE_TIMEOUT_S = 2
POLL_INTERVAL_S = 0.5

WebSocketFactory = Callable[[], AbstractContextManager[ClientConnection]]

_parse_message = TypeAdapter[Message | CropRequest | Pong](ServerMessage).validate_json


class StreamConnection:
    """Moves frames and messages between `StreamBuffers` and a WebSocket, which it reopens when it is lost."""

    def __init__(self, connect: WebSocketFactory, buffers: StreamBuffers, timeout_s: float, retry_s: float) -> None:
        self._connect = connect
        self._buffers = buffers
        self._timeout_s = timeout_s
        self._first_connection_deadline_s = monotonic() + retry_s
        self._has_ever_connected = False
        self._backoff_delays_s = iter_backoff_delays_s()

    def run(self) -> None:
        """Connect and reconnect until the stream is closed or an error is fatal.

        Only the first connection has a deadline. A fatal error is stored in `StreamBuffers.fatal_error`.
        """
        buffers = self._buffers
        try:
            while not buffers.is_closing:
                disconnect_error = self._run_connection()
                with buffers.condition:
                    was_connected = buffers.is_connected
                    buffers.reset_connection()
                    if buffers.is_closing:
                        return
                    has_timed_out = not self._has_ever_connected and monotonic() > self._first_connection_deadline_s
                    if has_timed_out or _is_fatal(disconnect_error):
                        raise disconnect_error
                    if was_connected:
                        buffers.deliver_message(ConnectionChanged(state="lost", detail=str(disconnect_error)))
                    buffers.condition.wait_for(lambda: buffers.is_closing, next(self._backoff_delays_s))
        except Exception as error:
            buffers.fatal_error = error
        finally:
            with buffers.condition:
                buffers.has_ended = True
                buffers.condition.notify_all()

    def _run_connection(self) -> Exception:
        """Open one connection and use it until it ends. Return the error that ended it."""
        try:
            with self._connect() as websocket:
                stop_event = threading.Event()
                sender = threading.Thread(target=self._send_frames, args=(websocket, stop_event), daemon=True)
                sender.start()
                try:
                    return self._receive_messages(websocket)
                finally:
                    _abort_connection(websocket)
                    with self._buffers.condition:
                        stop_event.set()
                        self._buffers.condition.notify_all()
                    sender.join()
        except InvalidStatus as error:
            return ServiceError(error.response.status_code, error.response.reason_phrase)
        except (OSError, EOFError, WebSocketException) as error:
            connect_error = httpx.ConnectError(str(error) or type(error).__name__)
            connect_error.__cause__ = error
            return connect_error

    def _receive_messages(self, websocket: ClientConnection) -> Exception:
        """Receive until the connection closes or a response times out. Return the corresponding error."""
        buffers = self._buffers
        rejection = None
        close_deadline_s = math.inf
        opened_at_s = monotonic()
        while (now_s := monotonic()) < close_deadline_s:
            with buffers.condition:
                if buffers.is_connected:
                    oldest_frame = next(iter(buffers.frames_in_flight.values()), None)
                    waiting_since_s = oldest_frame.sent_at_s if oldest_frame else now_s
                else:
                    waiting_since_s = opened_at_s
                if buffers.is_closing:
                    close_deadline_s = min(close_deadline_s, now_s + CLOSE_TIMEOUT_S)
            if now_s - waiting_since_s > self._timeout_s:
                break
            try:
                message = _parse_message(websocket.recv(POLL_INTERVAL_S))
            except TimeoutError:
                continue
            except ValidationError as error:
                if error.errors()[0]["type"] != "union_tag_invalid":  # a newer service may send more event types
                    raise
                continue
            except ConnectionClosed as closed:
                return _to_disconnect_error(closed, rejection)
            if isinstance(message, StreamError) and message.frame is None:
                rejection = message  # this client sends only well-formed messages, so a close frame follows
            else:
                self._handle_message(message)
        return httpx.ReadTimeout(f"The service did not respond within timeout_s={self._timeout_s:g}.")

    def _handle_message(self, message: Message | CropRequest | Pong) -> None:
        buffers = self._buffers
        with buffers.condition:
            if isinstance(message, CropRequest):
                buffers.apply_crop_request(message)
                return
            if not isinstance(message, Pong):
                buffers.deliver_message(message)
                return
            if self._has_ever_connected:
                buffers.deliver_message(ConnectionChanged(state="restored"))
            self._has_ever_connected = True
            self._backoff_delays_s = iter_backoff_delays_s()
            buffers.is_connected = True
            buffers.condition.notify_all()

    def _send_frames(self, websocket: ClientConnection, stop_event: threading.Event) -> None:
        with suppress(ConnectionClosed):
            # A rejection comes after the handshake, so only a pong confirms that the stream was accepted.
            websocket.send(Ping(type="ping").model_dump_json())
            while frame := self._wait_for_frame(stop_event):
                encoded_image, frame.metadata.crop = encode_frame(frame.image, frame.crop)
                websocket.send(frame.metadata.model_dump_json(exclude_none=True))
                websocket.send(encoded_image)
            websocket.close()

    def _wait_for_frame(self, stop_event: threading.Event) -> OutgoingFrame | None:
        buffers = self._buffers
        with buffers.condition:
            while not (stop_event.is_set() or buffers.is_closing):
                if buffers.is_connected and (frame := buffers.dequeue_frame()):
                    return frame
                buffers.condition.wait()
        return None


def _abort_connection(websocket: ClientConnection) -> None:
    """Shut the socket down, which unblocks a sender that is stuck on a hung service.

    No close frame is sent, so the next connection resumes the same visitors.
    """
    with suppress(OSError):
        websocket.socket.shutdown(socket.SHUT_RDWR)


def _to_disconnect_error(closed: ConnectionClosed, rejection: StreamError | None) -> Exception:
    close_code = closed.rcvd.code if closed.rcvd else CloseCode.ABNORMAL_CLOSURE
    if close_code == CloseCode.MESSAGE_TOO_BIG:
        return ServiceError(413, "A frame exceeds the service's message size limit (GAZESERVE_MAX_MESSAGE_BYTES).")
    if close_code > CLOSE_CODE_BASE:
        return ServiceError(close_code - CLOSE_CODE_BASE, rejection.detail if rejection else str(closed))
    return httpx.ReadError(f"The WebSocket connection closed: {closed}")


def _is_fatal(error: Exception) -> bool:
    if isinstance(error, ServiceError):
        return error.status in FATAL_STATUS_CODES
    return isinstance(error.__cause__, SSLCertVerificationError)
