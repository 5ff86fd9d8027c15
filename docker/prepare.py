"""Runs before Airflow's components at each start of the stack: the bucket, the admin's password, the database."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import boto3
from botocore.config import Config

s3 = boto3.client("s3", config=Config(retries={"mode": "standard", "total_max_attempts": 10}))
with suppress(s3.exceptions.BucketAlreadyExists, s3.exceptions.BucketAlreadyOwnedByYou):
    s3.create_bucket(Bucket=urlsplit(os.environ["AIRFLOW__XTRAIN__STORAGE"]).netloc)

passwords = Path(os.environ["AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE"])
passwords.touch(mode=0o600)
passwords.write_text(json.dumps({"admin": os.environ["ADMIN_PASSWORD"]}))

subprocess.run(["airflow", "db", "migrate"], check=True)
