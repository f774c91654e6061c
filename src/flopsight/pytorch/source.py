"""A model from any source, counted by its config reader. Importing this does not load torch."""

import sys
from typing import Any

from flopsight.core.errors import InputError
from flopsight.core.ledger import Ledger
from flopsight.core.workload import Workload
from flopsight.models.count import count
from flopsight.models.families import read
from flopsight.models.load import load_config


def is_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


class Source:
    def __init__(self, given: Any) -> None:
        self.module = given if is_module(given) else None
        self.config, self.name = load_config(given.config if self.module else given)
        self.model = read(self.config, self.name)
        self.max_len = self.model.max_len if self.model else None

    def ledger(self, workload: Workload) -> Ledger:
        if self.model is None:
            raise InputError(f"no reader covers the model_type of {self.name}. Give --params.")
        return count(self.model, workload)
