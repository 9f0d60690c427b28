"""An image's metadata, known before its layers are downloaded. Names follow `skopeo inspect`."""

import os

import msgspec


class Layer(msgspec.Struct, rename="pascal"):
    digest: str
    size: int

    def path_in(self, directory: str) -> str:
        return os.path.join(directory, self.digest.partition(":")[2])


class Description(msgspec.Struct, rename="pascal"):
    digest: str
    architecture: str
    os: str
    layers_data: list[Layer] | None = None
    env: list[str] | None = None

    @property
    def layers(self) -> list[Layer]:
        return self.layers_data or []

    @property
    def size(self) -> int:
        return sum(max(0, layer.size) for layer in self.layers)
