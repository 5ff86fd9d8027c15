# Airflow with this provider, and with neither Ray nor torch. Build it from the repository's root.
FROM python:3.11-slim-bookworm

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

COPY constraints.txt docker/airflow-requirements.txt /opt/xtrain/
RUN pip install --constraint /opt/xtrain/constraints.txt --requirement /opt/xtrain/airflow-requirements.txt

RUN --mount=target=/source pip install --constraint /opt/xtrain/constraints.txt /source
COPY docker/prepare.py /opt/xtrain/

# A new volume takes its owner from this folder.
RUN useradd --create-home --uid 50000 airflow && install --directory --owner airflow /var/lib/airflow
ENV AIRFLOW_HOME=/var/lib/airflow
USER airflow
WORKDIR /home/airflow
