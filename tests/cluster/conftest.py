import uuid

import boto3
import pytest
from moto.server import ThreadedMotoServer


@pytest.fixture(scope="module")
def s3():
    """A real S3 server on loopback. Clients get made-up credentials, and look for no others."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", uuid.uuid4().hex)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("MOTO_IAM_LOAD_MANAGED_POLICIES", "true")  # read at a process's first request
        patch.setenv("NO_PROXY", "127.0.0.1")
        for name in "AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3":
            patch.delenv(name, raising=False)
        yield boto3.Session().resource("s3")
    server.stop()


@pytest.fixture
def bucket(s3):
    return s3.create_bucket(Bucket=f"runs-{uuid.uuid4().hex}")
