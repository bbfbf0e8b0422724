"""File systems as Linux shows them to a process with a CPU quota, and the number of cores that each allows."""

OWN, V2, V1 = "proc/self/cgroup", "sys/fs/cgroup/", "sys/fs/cgroup/cpu/"
PERIOD = {V1 + "cpu.cfs_period_us": "100000\n"}
CASES = [
    ({}, None),
    ({OWN: "0::/\n", V2 + "cpu.max": "max 100000\n"}, None),
    ({OWN: "0::/\n", V2 + "cpu.max": "150000 100000\n"}, 2),
    ({OWN: "0::/\n", V2 + "cpu.max": "1000 100000\n"}, 1),
    ({OWN: "0::/a/b:c\n", V2 + "a/b:c/cpu.max": "500000 100000\n", V2 + "a/cpu.max": "300000 100000\n"}, 3),
    ({OWN: "5:cpuset:/x\n4:cpuacct,cpu:/docker/f00\n0::/\n", V1 + "cpu.cfs_quota_us": "400000\n", **PERIOD}, 4),
    ({OWN: "4:cpu,cpuacct:/\n", V1 + "cpu.cfs_quota_us": "-1\n", **PERIOD}, None),
    ({OWN: "4:cpuset:/\n", V1 + "cpu.cfs_quota_us": "100000\n", **PERIOD}, None),
]


def lay_out(files, root):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root
