# From the project's root: docker build -f docker/Dockerfile -t wsinorm:0.3.0 .
FROM python:3.14-slim AS build
ARG EXTRAS=s3
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY wsinorm wsinorm
RUN python -m venv /opt/wsinorm && /opt/wsinorm/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python:3.14-slim
COPY --from=build /opt/wsinorm /opt/wsinorm
RUN useradd --uid 1000 --create-home wsinorm
# Whichever user the container runs as, Numba needs somewhere to keep its compiled code.
ENV PATH=/opt/wsinorm/bin:$PATH NUMBA_CACHE_DIR=/tmp/numba
USER 1000:1000
WORKDIR /home/wsinorm
ENTRYPOINT ["wsinorm"]
CMD ["--help"]
