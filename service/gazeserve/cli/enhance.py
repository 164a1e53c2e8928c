"""`gazeserve enhance`: low-light enhancement of one image, without a server."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from gazeserve.cli.settings_options import with_settings
from gazeserve.errors import InvalidInput
from gazeserve.inference.configured_engine import open_configured_engine
from gazeserve.schemas.face import EnhanceMethod
from gazeserve.settings import Settings

FORMAT_BY_SUFFIX: dict[str, Literal["jpeg", "png"]] = {".jpg": "jpeg", ".jpeg": "jpeg", ".png": "png"}


@with_settings("model_dir", "cache_dir", "device", "max_pixels")
def enhance(
    image_path: Annotated[
        Path, typer.Argument(metavar="IMAGE", exists=True, dir_okay=False, help="A JPEG, PNG, WebP, HEIC or AVIF file.")
    ],
    output_path: Annotated[
        Path | None,
        typer.Argument(metavar="OUT", dir_okay=False, help="Ends in .jpg or .png. Default: NAME.enhanced.jpg."),
    ] = None,
    method: EnhanceMethod = "gan",
    *,
    settings: Settings,
) -> None:
    """Brighten a low-light image, and print the path of the result."""
    from gazeserve.models.registry import ModelRegistry
    from gazeserve.serving.enhancer import EnhancementRunner

    output_path = output_path or Path(f"{image_path.stem}.enhanced.jpg")
    image_format = FORMAT_BY_SUFFIX.get(output_path.suffix.lower())
    if image_format is None:
        raise InvalidInput(f"OUT: expected a path that ends in .jpg or .png, got {output_path}")
    if output_path.exists() and output_path.samefile(image_path):
        raise InvalidInput(f"OUT: {output_path} is the original image. Choose another path")
    registry = ModelRegistry(settings.model_dir)
    enhancer = EnhancementRunner(registry, settings.max_pixels)
    enhancer.engine = open_configured_engine(registry, settings)
    output_path.write_bytes(enhancer.enhance_image_sync(image_path.read_bytes(), method, image_format))
    typer.echo(output_path)
