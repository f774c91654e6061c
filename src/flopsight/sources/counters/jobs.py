"""Which job is using a GPU, by the labels that Slurm or Kubernetes put on its series."""

import re
from collections.abc import Container, Mapping

from flopsight.core.errors import InputError

_SLURM_LABELS = ("hpc_job", "job_id", "slurm_job_id", "slurm_job", "jobid")
_EXPORTER_POD = re.compile(r"dcgm-exporter|metrics-exporter")
_LABEL_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_]*")
# `--by label:job` means the label itself, where `--by job` means a Slurm job or a pod.
_LABEL_PREFIX = "label:"


def check_label_name(text: str, what: str) -> str:
    """`text`, if it is valid as a label's name."""
    if not _LABEL_NAME.fullmatch(text):
        raise InputError(f"{what} cannot be {text[:40]!r}. A label has letters, digits and _.")
    return text


def check_grouping(text: str) -> str:
    """The value of `--by`, if it is valid."""
    check_label_name(text.strip().removeprefix(_LABEL_PREFIX), "--by")
    return text.strip()


def first_label(labels: Mapping[str, str], *names: str) -> str:
    """The value of the first of these labels that is set, or an empty string."""
    return next(filter(None, map(labels.get, names)), "")


def daemon_set_of(labels: Mapping[str, str]) -> str:
    """The namespace and the part of a pod's name that the pods of one DaemonSet share."""
    return f"{labels.get('namespace')}/{labels.get('pod', '').rpartition('-')[0]}"


def job_of(labels: Mapping[str, str], by: str, exporters: Container[str] = ()) -> tuple[str, ...]:
    """The group, the Slurm job or the pod within it, and the cluster. Empty if there is no group.

    Unless it honours labels, Prometheus renames a workload's to exported_pod and so on, and `pod`
    is the exporter's own. `exporters` are the DaemonSets of such pods.
    """
    pod_is_exporter = (
        daemon_set_of(labels) in exporters
        or "exported_pod" in labels
        or _EXPORTER_POD.search(labels.get("pod", ""))
    )
    if pod_is_exporter:
        namespace = first_label(labels, "exported_namespace", "pod_namespace")
        pod = first_label(labels, "exported_pod", "pod_name")
    else:
        namespace = first_label(labels, "exported_namespace", "namespace", "pod_namespace")
        pod = first_label(labels, "pod", "pod_name")
    if namespace and pod:
        pod = f"{namespace}/{pod}"
    slurm_job = first_label(labels, *_SLURM_LABELS)

    built_in = {"job": slurm_job or pod, "slurm": slurm_job, "pod": pod, "namespace": namespace}
    label = by.removeprefix(_LABEL_PREFIX)
    group = built_in[by] if by in built_in else first_label(labels, f"exported_{label}", label)
    if not group:
        return ()
    if by not in built_in and "job" in label:
        # A label that names a job joins its pods.
        pod = group
    return group, slurm_job or pod or group, labels.get("cluster", "")
