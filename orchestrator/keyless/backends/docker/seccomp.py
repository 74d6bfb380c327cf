"""The system calls that our containers may make.

An engine's own profile is not enough. A vsock reaches a virtual machine's host with no network interface,
and some default profiles allow one: directly, through socketcall(2), or through io_uring.
"""

import json
from collections.abc import Collection

_ALLOWED = """
    access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat faccessat2
    fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl fdatasync flock fstat fstatfs
    fsync ftruncate futimesat getcwd getdents getdents64 ioctl lchown link linkat lseek lstat mkdir mkdirat
    mknod mknodat newfstatat open openat openat2 pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2
    read readahead readlink readlinkat readv rename renameat renameat2 rmdir sendfile splice stat statfs
    statx symlink symlinkat sync sync_file_range syncfs tee truncate umask unlink unlinkat utime utimensat
    utimes vmsplice write writev

    fgetxattr flistxattr fremovexattr fsetxattr getxattr lgetxattr listxattr llistxattr lremovexattr
    lsetxattr removexattr setxattr

    epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2
    inotify_add_watch inotify_init inotify_init1 inotify_rm_watch io_cancel io_destroy io_getevents
    io_pgetevents io_setup io_submit poll ppoll pselect6 select

    brk madvise membarrier memfd_create mincore mlock mlock2 mlockall mmap mprotect mremap msync munlock
    munlockall munmap pkey_alloc pkey_free pkey_mprotect

    arch_prctl capget capset execve execveat exit exit_group fork futex futex_waitv get_robust_list getcpu
    getpgid getpgrp getpid getppid getpriority getrlimit getrusage getsid gettid ioprio_get ioprio_set
    pidfd_open prctl process_vm_readv process_vm_writev ptrace restart_syscall rseq
    sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getattr sched_getparam
    sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setattr sched_setparam
    sched_setscheduler sched_yield set_robust_list set_tid_address setpgid setpriority setrlimit setsid
    vfork wait4 waitid

    getegid geteuid getgid getgroups getresgid getresuid getuid setfsgid setfsuid setgid setgroups setregid
    setresgid setresuid setreuid setuid landlock_add_rule landlock_create_ruleset landlock_restrict_self
    seccomp

    kill pause pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn
    rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack signalfd signalfd4 tgkill tkill

    alarm clock_getres clock_gettime clock_nanosleep getitimer gettimeofday nanosleep setitimer time
    timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create timerfd_gettime
    timerfd_settime times

    mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv msgsnd
    semctl semget semop semtimedop shmat shmctl shmdt shmget

    accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg sendmmsg
    sendmsg sendto setsockopt shutdown socketpair

    getrandom sysinfo uname
""".split()  # noqa: SIM905

# Linux's numbers, whatever the host is: AF_UNIX, AF_INET, AF_INET6, AF_NETLINK and AF_PACKET.
_SOCKET_FAMILIES = (1, 2, 10, 16, 17)
_NEW_NAMESPACE_FLAGS = 0x7E020000
_PERSONALITIES = (0, 8, 0x20000, 0x20008, 0xFFFFFFFF)
_LINUX_ENOSYS = 38
_PID_BITS = 23


def security_options(capabilities: Collection[str] = ()) -> list[str]:
    def allow(name: str, operator: str, value: int, masked: int = 0) -> dict[str, object]:
        argument = {"index": 0, "op": operator, "value": value, "valueTwo": masked}
        return {"names": [name], "action": "SCMP_ACT_ALLOW", "args": [argument]}

    rules = [
        {"names": _ALLOWED + ["chroot"] * ("SYS_CHROOT" in capabilities), "action": "SCMP_ACT_ALLOW"},
        *(allow("socket", "SCMP_CMP_EQ", family) for family in _SOCKET_FAMILIES),
        *(allow("personality", "SCMP_CMP_EQ", persona) for persona in _PERSONALITIES),
        # Its own limits, and any other process's but the guest's, from which each later command has them.
        allow("prlimit64", "SCMP_CMP_EQ", 0),
        *(allow("prlimit64", "SCMP_CMP_MASKED_EQ", 1 << bit, 1 << bit) for bit in range(1, _PID_BITS)),
        allow("clone", "SCMP_CMP_MASKED_EQ", _NEW_NAMESPACE_FLAGS),
        # A filter cannot read clone3's flags. "Not implemented" makes the C library use clone.
        {"names": ["clone3", "io_uring_setup"], "action": "SCMP_ACT_ERRNO", "errnoRet": _LINUX_ENOSYS},
    ]
    # Naming no architecture leaves only the native one. The 32-bit one has socketcall.
    return [
        "no-new-privileges",
        "seccomp=" + json.dumps({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules}),
    ]
