"""The parts of the OpenAPI schema that FastAPI cannot derive: upload bodies and security requirements."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from gazeserve.api.middleware.access_control import SESSION_PATH_PATTERN, SESSION_QUERY_ROUTE_LIMITS, is_public_route

API_KEY_SECURITY_SCHEME = {
    "type": "http",
    "scheme": "bearer",
    "description": "GAZESERVE_API_KEY, if the service has one.",
}


def build_upload_openapi(
    query_model: type[BaseModel], json_key: str = "image", description: str = "A JPEG, PNG, WebP, HEIC or AVIF image."
) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that parses its own query and accepts a raw, multipart or JSON upload."""
    query_schema = query_model.model_json_schema()
    required_names = query_schema.get("required", ())
    binary_schema = {"type": "string", "format": "binary"}
    base64_schema = {"type": "string", "description": "Base64 or a data URL."}
    body_schemas = {
        "application/octet-stream": binary_schema,
        "multipart/form-data": {"type": "object", "required": ["file"], "properties": {"file": binary_schema}},
        "application/json": {"type": "object", "required": [json_key], "properties": {json_key: base64_schema}},
    }
    return {
        "parameters": [
            {"name": name, "in": "query", "required": name in required_names, "schema": schema}
            for name, schema in query_schema["properties"].items()
        ],
        "requestBody": {
            "description": description,
            "required": True,
            "content": {media_type: {"schema": schema} for media_type, schema in body_schemas.items()},
        },
    }


def add_openapi_security(app: FastAPI) -> None:
    """Add the access control rules to the schema of `app`, which gives /docs its Authorize button."""
    generate_schema = app.openapi
    app.openapi = lambda: _add_security_requirements(generate_schema())  # type: ignore[method-assign]


def _add_security_requirements(schema: dict[str, Any]) -> dict[str, Any]:
    schema.setdefault("components", {})["securitySchemes"] = {"key": API_KEY_SECURITY_SCHEME}
    for path, operations in schema["paths"].items():
        accepts_session_id = path in SESSION_QUERY_ROUTE_LIMITS or SESSION_PATH_PATTERN.match(path)
        for method, operation in operations.items():
            if not is_public_route(method.upper(), path):
                operation["security"] = [{"key": []}, {}] if accepts_session_id else [{"key": []}]
    return schema
