"""Whose a GPU is, by its labels."""

import re
from collections.abc import Container, Mapping

from flopsight.core.errors import InputError

_SLURM = ("hpc_job", "job_id", "slurm_job_id", "slurm_job", "jobid")
_OWN_POD = re.compile(r"dcgm-exporter|metrics-exporter")
_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_]*")
_PLAIN = "label:"


def label_name(text: str, what: str) -> str:
    if not _NAME.fullmatch(text):
        raise InputError(f"{what} cannot be {text[:40]!r}. A label has letters, digits and _.")
    return text


def grouping(text: str) -> str:
    label_name(text.strip().removeprefix(_PLAIN), "--by")
    return text.strip()


def family(labels: Mapping[str, str]) -> str:
    """What the pods of one DaemonSet share."""
    return f"{labels.get('namespace')}/{labels.get('pod', '').rpartition('-')[0]}"


def job_of(labels: Mapping[str, str], by: str, exporters: Container[str] = ()) -> tuple[str, ...]:
    """The group, the Slurm job or the pod within it, and the cluster. Empty if there is no group.

    Unless it honours labels, Prometheus renames a workload's to exported_pod and so on, and `pod`
    is the exporter's own. `exporters` are the `family` of such pods.
    """
    own_pod = (
        family(labels) in exporters
        or "exported_pod" in labels
        or _OWN_POD.search(labels.get("pod", ""))
    )

    def of_workload(name: str) -> str:
        plain = "" if own_pod else labels.get(name)
        return labels.get(f"exported_{name}") or plain or ""

    slurm = next(filter(None, map(labels.get, _SLURM)), "")
    namespace = of_workload("namespace") or labels.get("pod_namespace", "")
    pod = of_workload("pod") or labels.get("pod_name", "")
    pod = f"{namespace}/{pod}" if namespace and pod else pod
    known = {"job": slurm or pod, "slurm": slurm, "pod": pod, "namespace": namespace}
    name = by.removeprefix(_PLAIN)
    group = known[by] if by in known else labels.get(f"exported_{name}") or labels.get(name, "")
    # A label that names a job joins its pods.
    unit = slurm or (group if by not in known and "job" in name else pod) or group
    return (group, unit, labels.get("cluster", "")) if group else ()
