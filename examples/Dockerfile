# A trainer's image: any Python image, with the paceline package in it.
#
#     docker build -f examples/Dockerfile -t paceline-examples:0.1.0 .
FROM rust:1.95-trixie AS build
RUN apt-get update && apt-get install --yes python3-pip
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.13-slim-trixie
COPY --from=build /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl scikit-learn
COPY examples/*.py /examples/
WORKDIR /examples
USER 1000
