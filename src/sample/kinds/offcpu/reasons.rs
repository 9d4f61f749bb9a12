//! Why a thread is blocked, from the functions on its stack and its state.

use crate::model::BlockReason::{self, Disk, Lock, Memory, Network, Other, Poll, Sleep};

/// What else must hold for a rule to apply.
#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Always,
    /// A signal would not wake the thread.
    Uninterruptible,
    InFutex,
    /// In a futex, and the interpreter itself waits for a Python function.
    UnderPython,
    /// The same, and the name is the whole name of that function.
    InPythonFunction,
}
use Condition::{Always, InFutex, InPythonFunction, UnderPython, Uninterruptible};

pub struct BlockedThread<'a> {
    /// The names of the functions on its stack.
    pub kernel: &'a [&'a str],
    pub user: &'a [&'a str],
    /// Its innermost Python function, unless that has called native code other than the interpreter and the C library.
    pub python_function: Option<&'a str>,
    pub is_uninterruptible: bool,
}

const FUTEX: [&str; 2] = ["futex_wait", "do_futex"];
const CONDITION_VARIABLE: [&str; 3] = ["pthread_cond_", "__pthread_cond_", "___pthread_cond_"];

/// How the names of functions begin. The first rule that has a function anywhere on the stack gives the reason.
#[rustfmt::skip]
const RULES: [(BlockReason, Condition, &[&str]); 14] = [
    (Memory, Always, &[
        "try_to_free_pages", "try_to_free_mem_cgroup_pages", "try_to_compact_pages", "__alloc_pages_slowpath",
        "mem_cgroup_handle_over_high", "__mem_cgroup_handle_over_high", "mem_cgroup_oom", "reclaim_throttle",
        "do_swap_page", "shmem_swapin", "migration_entry_wait", "handle_userfault",
    ]),
    (Lock, Always, &[
        "__mutex_lock", "rwsem_down_", "rt_mutex_", "__down", "percpu_rwsem_wait", "__lock_sock", "futex_lock_pi",
        "locks_lock_inode_wait", "flock_lock_inode_wait", "posix_lock_inode_wait", "fcntl_setlk", "do_lock_file_wait",
        "do_semtimedop", "__do_semtimedop",
    ]),
    (Poll, Always, &[
        "ep_poll", "do_epoll_", "do_select", "core_sys_select", "do_poll", "do_sys_poll", "io_cqring_wait",
    ]),
    (Disk, Always, &[
        "io_schedule", "folio_wait_", "wait_on_page_", "__folio_lock", "__lock_page", "__wait_on_buffer",
        "submit_bio_wait", "blk_io_schedule", "blk_mq_get_tag", "balance_dirty_pages", "wb_wait_for_completion",
        "jbd2_", "xlog_wait", "btrfs_commit_transaction", "vfs_fsync", "do_fsync", "do_io_getevents",
        "request_wait_answer",
    ]),
    (Network, Always, &[
        "sk_wait_data", "sk_stream_wait_", "__skb_wait_for_more_packets", "sock_alloc_send_", "tcp_recvmsg",
        "tcp_sendmsg", "inet_csk_accept", "inet_wait_for_connect", "unix_stream_", "unix_accept", "sock_recvmsg",
        "sock_read_iter", "sock_write_iter", "__sys_recv", "__sys_send", "__sys_connect", "__sys_accept",
        "rpc_wait_bit_killable",
    ]),
    (Sleep, Always, &[
        "do_nanosleep", "hrtimer_nanosleep", "common_nsleep", "msleep", "sigsuspend", "do_sigtimedwait",
        "__do_sys_pause", "__x64_sys_pause", "__arm64_sys_pause",
    ]),
    // These runtimes build their locks on condition variables and semaphores.
    (Lock, InFutex, &[
        "ObjectMonitor::enter", "ObjectMonitor::Enter", "java.util.concurrent.locks.ReentrantLock.",
        "java.util.concurrent.locks.ReentrantReadWriteLock$", "java.util.concurrent.locks.StampedLock.",
        "java.util.concurrent.Semaphore.", "take_gil", "PyEval_RestoreThread", "PyGILState_Ensure", "Semaphore.acquire",
    ]),
    // The GIL is the interpreter's one use of a condition variable, and `take_gil` is often stripped.
    (Lock, UnderPython, &CONDITION_VARIABLE),
    (Sleep, InFutex, &["JVM_Sleep"]),
    // A worker that waits to be given work is idle, and no lock holds it up.
    (Other, InFutex, &CONDITION_VARIABLE),
    (Other, InFutex, &[
        "pthread_join", "__pthread_clockjoin", "std::__atomic_futex_unsigned_base::",
        // Go.
        "runtime.notesleep", "runtime.notetsleep",
        // Rust, whose library moves these between versions.
        "std::thread::park", "std::thread::functions::park", "std::thread::Thread::park",
        "std::thread::thread::Thread::park", "std::thread::thread::Thread>::park", "std::sync::mpmc",
        "std::sync::condvar", "std::sync::poison::condvar", "std::sys::sync::condvar",
        "std::sys::unix::locks::futex_condvar", "parking_lot::condvar",
        // Python's `SimpleQueue`, stripped or not; HotSpot's collectors; Node.js.
        "_queue.cpython-", "_queue_SimpleQueue_get", "PosixSemaphore::wait", "uv_sem_wait",
    ]),
    // Python builds these on its locks. `_worker` is a thread of a pool, and before 3.11 a name may lack its class.
    (Other, InPythonFunction, &[
        "Condition.wait", "wait", "Thread.join", "Thread._wait_for_tstate_lock", "_wait_for_tstate_lock", "_worker",
    ]),
    (Lock, InFutex, &FUTEX),
    (Disk, Uninterruptible, &[
        "vfs_read", "vfs_write", "filemap_fault", "path_openat", "iterate_dir", "ext4_", "xfs_", "btrfs_", "f2fs_",
    ]),
];

fn has_any(functions: &[&str], beginnings: &[&str]) -> bool {
    let begins = |function: &&str| {
        // Rust's newer mangling writes a method as `<Type>::method`.
        let function = function.trim_start_matches('<');
        beginnings
            .iter()
            .any(|beginning| function.starts_with(beginning))
    };
    functions.iter().any(begins)
}

/// Only the kernel's functions count, but for the rules on futexes.
pub fn reason(thread: &BlockedThread) -> BlockReason {
    let BlockedThread { kernel, user, .. } = *thread;
    let is_in_futex = has_any(kernel, &FUTEX);
    let python_function = thread.python_function.filter(|_| is_in_futex);
    let applies = |(_, condition, beginnings): &&(BlockReason, Condition, &[&str])| match condition
    {
        Always => has_any(kernel, beginnings),
        Uninterruptible => thread.is_uninterruptible && has_any(kernel, beginnings),
        InFutex => is_in_futex && (has_any(user, beginnings) || has_any(kernel, beginnings)),
        UnderPython => python_function.is_some() && has_any(user, beginnings),
        InPythonFunction => python_function.is_some_and(|name| beginnings.contains(&name)),
    };
    RULES
        .iter()
        .find(applies)
        .map_or(Other, |(reason, ..)| *reason)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deepest_cause_wins_and_an_idle_worker_holds_no_lock() {
        for (kernel, user, is_uninterruptible, expected) in [
            (
                "io_schedule folio_wait_bit_common do_swap_page",
                "",
                true,
                Memory,
            ),
            (
                "rwsem_down_write_slowpath ext4_file_write_iter vfs_write",
                "",
                true,
                Lock,
            ),
            ("io_schedule io_cqring_wait", "", false, Poll),
            ("xfs_buf_lock vfs_read", "", true, Disk),
            ("pipe_read vfs_read", "tcp_recvmsg", false, Other),
            (
                "futex_wait_queue do_futex",
                "__lll_lock_wait pthread_mutex_lock",
                false,
                Lock,
            ),
            (
                "futex_wait_queue do_futex",
                "pthread_cond_wait worker",
                false,
                Other,
            ),
            (
                "futex_wait_queue do_futex",
                "pthread_cond_timedwait take_gil",
                false,
                Lock,
            ),
            (
                "do_futex",
                "<parking_lot::condvar::Condvar>::wait_until_internal",
                false,
                Other,
            ),
            (
                "do_futex",
                "parking_lot::condvar::Condvar::wait_until_internal",
                false,
                Other,
            ),
            (
                "do_futex",
                "parking_lot::raw_mutex::RawMutex::lock_slow",
                false,
                Lock,
            ),
            ("do_futex", "__lll_lock_wait wait _worker", false, Lock),
            ("", "", true, Other),
        ] {
            let [kernel, user] =
                [kernel, user].map(|names| Vec::from_iter(names.split_whitespace()));
            let thread = BlockedThread {
                kernel: &kernel,
                user: &user,
                python_function: None,
                is_uninterruptible,
            };
            assert_eq!(reason(&thread), expected, "{kernel:?} {user:?}");
        }
    }
}
