"""Errors in the form of OpenAI's API."""

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from fastseq.io.parsing import Json

LONGEST_MESSAGE = 2000  # characters, since a message may quote the request


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @classmethod
    def of_invalid(cls, error: ValidationError) -> "ApiError":
        """Where a field may have several types, the error that got deepest is about the one that was meant."""
        first = max(error.errors(), key=lambda found: len(found["loc"]))
        param = ".".join(str(part) for part in first["loc"])
        cause = "this server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
        return cls(400, f"{param or 'the request'}: {cause}", param=str(first["loc"][0]) if first["loc"] else None)

    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = str(self)[:LONGEST_MESSAGE].encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, {"Retry-After": "1"} if self.status == 429 else None)


async def error_response(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}").response()
    return ApiError(500, "the server failed; its log has the cause").response()
