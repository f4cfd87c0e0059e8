# PostgreSQL and RabbitMQ for the examples and tests, reachable from this machine only.
#
#   docker compose -f examples/compose.yaml up --detach --wait
#   export SIDEWORK_TEST_POSTGRES_URL=postgres://sidework:sidework@127.0.0.1:5432/sidework
#   export SIDEWORK_TEST_AMQP_URL=amqp://sidework:sidework@127.0.0.1:5672/%2f
name: sidework

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: sidework
      POSTGRES_PASSWORD: sidework
    ports:
      - "127.0.0.1:5432:5432"
    healthcheck:
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=sidework"]
      interval: 2s
      retries: 30

  rabbitmq:
    image: rabbitmq:4-management
    environment:
      RABBITMQ_DEFAULT_USER: sidework
      RABBITMQ_DEFAULT_PASS: sidework
    ports:
      - "127.0.0.1:5672:5672"
      - "127.0.0.1:15672:15672"
    healthcheck:
      test: ["CMD", "bash", "-c", "</dev/tcp/127.0.0.1/5672"]
      interval: 2s
      retries: 30
