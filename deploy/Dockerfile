# From the top of the repository: docker build -f deploy/Dockerfile -t turnstream .
FROM python:3.11-slim AS build
WORKDIR /source
COPY LICENSE README.md constraints.txt pyproject.toml ./
COPY services services
RUN python -m venv /opt/turnstream \
 && /opt/turnstream/bin/pip install --no-cache-dir --constraint constraints.txt ".[a2a,code,mcp,otel,pydantic-ai]"

FROM python:3.11-slim
COPY --from=build /opt/turnstream /opt/turnstream
ENV PATH=/opt/turnstream/bin:$PATH
# turnstream.toml, and the modules of its tools, go here.
WORKDIR /etc/turnstream
USER 10001:10001
EXPOSE 8080
ENTRYPOINT ["turnstream"]
CMD ["serve", "--http", "0.0.0.0:8080"]
