"""Signs a client's calls with the server's time, since Flower refuses a time that is 5 s ahead of its own."""

from base64 import b64encode
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.common.constant import TIMESTAMP_HEADER
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext


class Signer:
    """One of Flower's interceptors. A call that is refused for its time sets the time of the next."""

    def __init__(self, key: EllipticCurvePrivateKey) -> None:
        self._key = key
        self.public_key = public_key_to_bytes(key.public_key())
        self._lag = timedelta()
        """How far this machine's clock is behind the server's."""

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        timestamp = (datetime.now(UTC) + self._lag).isoformat()
        signature = sign_message(self._key, timestamp.encode())
        headers = context.request.headers
        headers[FLEET_HTTP_PUBLIC_KEY_HEADER] = b64encode(self.public_key).decode()
        headers[TIMESTAMP_HEADER] = timestamp
        headers[FLEET_HTTP_SIGNATURE_HEADER] = b64encode(signature).decode()
        response = call_next(context)
        if response.status_code == httpx.codes.UNAUTHORIZED:
            with suppress(KeyError, ValueError, TypeError):
                self._lag = parsedate_to_datetime(response.headers["date"]) - datetime.now(UTC)
        return response
