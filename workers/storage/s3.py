"""An S3 client, set up from the environment's usual variables."""

import os
from functools import cache

from pyarrow import fs

SCHEME = "s3://"
KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
SETTINGS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_MAX_ATTEMPTS")
_ATTEMPTS = 6  # with the client's back-off, they span up to half a minute


def client(bucket: str) -> fs.FileSystem:
    return _client(bucket, *(os.environ.get(name) or None for name in KEYS + SETTINGS))


@cache
def _client(bucket: str, *values: str | None) -> fs.FileSystem:
    key, secret, token, s3_endpoint, any_endpoint, region, default_region, attempts = values
    endpoint, keys = s3_endpoint or any_endpoint, {}
    if key and secret:
        keys = {"access_key": key, "secret_key": secret, "session_token": token}
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")  # it has nothing to add to these
    return fs.S3FileSystem(
        **keys,
        endpoint_override=endpoint,
        region=region or default_region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        connect_timeout=10,
        request_timeout=30,  # of silence
        allow_delayed_open=True,  # a small file then takes one request, not three
        retry_strategy=fs.AwsStandardS3RetryStrategy(int(attempts or _ATTEMPTS)),
    )
