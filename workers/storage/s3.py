"""An S3 client, set up from the environment's usual variables."""

import os
import re
from functools import cache, partial

from pyarrow import fs

SCHEME = "s3://"
KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
SETTINGS = (
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT_URL",
    "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_CA_BUNDLE",
    "AWS_MAX_ATTEMPTS",
)
_ATTEMPTS = 6  # with the client's back-off, they span up to half a minute


def client(bucket: str) -> fs.FileSystem:
    return _client(bucket, *(os.environ.get(name) or None for name in KEYS + SETTINGS))


@cache
def _client(bucket: str, *values: str | None) -> fs.FileSystem:
    key, secret, token, s3_endpoint, endpoint, no_endpoint, region, default_region, bundle, attempts = values
    keys = {}
    if key and secret:
        keys = {"access_key": key, "secret_key": secret, "session_token": token}
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")  # it has nothing to add to these
    connect = partial(
        fs.S3FileSystem,
        **keys,
        endpoint_override=None if str(no_endpoint).lower() == "true" else s3_endpoint or endpoint,
        tls_ca_file_path=bundle,
        connect_timeout=10,
        request_timeout=30,  # of silence
        allow_delayed_open=True,  # a small file then takes one request, not three
        retry_strategy=fs.AwsStandardS3RetryStrategy(int(attempts or _ATTEMPTS)),
    )
    # As in AWS's own tools, the configured region is asked first, and redirects to the bucket's.
    system = connect(region=region or default_region or "us-east-1")
    try:
        system.get_file_info(bucket)
    except OSError as error:  # keys that may use only a prefix are refused here, and still work
        if elsewhere := re.search(r"the bucket is located in '([\w-]+)'", str(error)):
            return connect(region=elsewhere[1])
        if "NETWORK_CONNECTION" in str(error):
            raise
    return system
