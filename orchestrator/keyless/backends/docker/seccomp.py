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
    lsetxattr removexattr setxattr getxattrat listxattrat removexattrat setxattrat

    epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2
    inotify_add_watch inotify_init inotify_init1 inotify_rm_watch io_cancel io_destroy io_getevents
    io_pgetevents io_setup io_submit poll ppoll pselect6 select

    brk madvise membarrier memfd_create mincore mlock mlock2 mlockall mmap mprotect mremap msync munlock
    munlockall munmap cachestat map_shadow_stack mseal pkey_alloc pkey_free pkey_mprotect

    arch_prctl capget capset execve execveat exit exit_group fork futex futex_waitv get_robust_list getcpu
    getpgid getpgrp getpid getppid getpriority getrlimit getrusage getsid gettid ioprio_get ioprio_set
    pidfd_open prctl process_vm_readv process_vm_writev ptrace restart_syscall rseq
    sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getattr sched_getparam
    sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setattr sched_setparam
    sched_setscheduler sched_yield set_robust_list set_tid_address setpgid setpriority setrlimit setsid
    vfork wait4 waitid futex_requeue futex_wait futex_wake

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
_FORBIDDEN = """
    acct add_key adjtimex bpf clock_adjtime clock_settime delete_module fanotify_init finit_module init_module ioperm iopl
    kexec_file_load kexec_load keyctl mount open_by_handle_at perf_event_open pivot_root quotactl reboot request_key
    setdomainname sethostname setns settimeofday swapoff swapon syslog umount2 unshare userfaultfd vhangup
""".split()  # noqa: SIM905

# Linux's numbers, whatever the host is: AF_UNIX, AF_INET, AF_INET6, AF_NETLINK and AF_PACKET.
_SOCKET_FAMILIES = (1, 2, 10, 16, 17)
_NEW_NAMESPACE_FLAGS = 0x7E020000
_PERSONALITIES = (0, 8, 0x20000, 0x20008, 0xFFFFFFFF)
_AF_VSOCK = 40
_ARCHITECTURES = ("SCMP_ARCH_X86_64", "SCMP_ARCH_AARCH64")
_LINUX_EPERM, _LINUX_ENOSYS = 1, 38
_PID_BITS = 23


def security_options(capabilities: Collection[str] = ()) -> list[str]:
    return ["no-new-privileges", profile(capabilities)]


def profile(capabilities: Collection[str]) -> str:
    """A call that it does not know is "not implemented", on which a C library falls back to an older one."""

    def when(name: str, operator: str, value: int, masked: int = 0) -> dict[str, object]:
        return {"names": [name], "args": [{"index": 0, "op": operator, "value": value, "valueTwo": masked}]}

    def with_any_bit(name: str, bits: int) -> list[dict[str, object]]:
        return [when(name, "SCMP_CMP_MASKED_EQ", 1 << bit, 1 << bit) for bit in range(32) if bits >> bit & 1]

    may_chroot = "SYS_CHROOT" in capabilities
    allowed: list[dict[str, object]] = [
        {"names": _ALLOWED + ["chroot"] * may_chroot},
        *(when("socket", "SCMP_CMP_EQ", family) for family in _SOCKET_FAMILIES),
        *(when("personality", "SCMP_CMP_EQ", persona) for persona in _PERSONALITIES),
        # Its own limits, and any other process's but the guest's, from which each later command has them.
        when("prlimit64", "SCMP_CMP_EQ", 0),
        *with_any_bit("prlimit64", (1 << _PID_BITS) - 2),
        # A filter cannot read clone3's flags, so that one stays unknown.
        when("clone", "SCMP_CMP_MASKED_EQ", _NEW_NAMESPACE_FLAGS),
    ]
    forbidden: list[dict[str, object]] = [
        {"names": _FORBIDDEN + ["chroot"] * (not may_chroot)},
        when("socket", "SCMP_CMP_EQ", _AF_VSOCK),
        when("prlimit64", "SCMP_CMP_EQ", 1),
        *with_any_bit("clone", _NEW_NAMESPACE_FLAGS),
    ]
    rules = [
        *({**rule, "action": "SCMP_ACT_ALLOW"} for rule in allowed),
        *({**rule, "action": "SCMP_ACT_ERRNO", "errnoRet": _LINUX_EPERM} for rule in forbidden),
        # An engine from before `defaultErrnoRet` would say EPERM, on which no C library falls back.
        {"names": ["clone3", "io_uring_setup"], "action": "SCMP_ACT_ERRNO", "errnoRet": _LINUX_ENOSYS},
    ]
    # A 32-bit architecture has socketcall. With none named, runc would leave newer calls at EPERM too.
    default = {"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": _LINUX_ENOSYS}
    return "seccomp=" + json.dumps({**default, "architectures": _ARCHITECTURES, "syscalls": rules})
