"""A library whose functions run only on PEs."""

import warnings

import shmem


def get_role():
    if shmem.my_pe() == 0:
        return "root"
    return "worker"


def run_before_failure():
    warnings.warn("deprecated before a failure", DeprecationWarning, stacklevel=2)


def run_before_xfail():
    warnings.warn(f"warning of PE {shmem.my_pe()}", stacklevel=2)


def release_resource(path):
    path.write_text("released")
