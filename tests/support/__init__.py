"""What several tests share: small models, independent counts, and made-up inputs."""
