//! Why a thread is blocked, from the functions on its stack and its state.

use crate::model::BlockReason::{self, Disk, Lock, Memory, Network, Other, Poll, Sleep};

/// What else must hold for a rule to apply.
#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Always,
    /// A signal would not wake the thread.
    Uninterruptible,
    InFutex,
}
use Condition::{Always, InFutex, Uninterruptible};

const FUTEX: [&str; 2] = ["futex_wait", "do_futex"];

/// How the names of functions begin. The first rule that has a function anywhere on the stack gives the reason.
#[rustfmt::skip]
const RULES: [(BlockReason, Condition, &[&str]); 11] = [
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
    (Lock, InFutex, &["ObjectMonitor::enter", "ObjectMonitor::Enter", "take_gil"]),
    (Sleep, InFutex, &["JVM_Sleep"]),
    // A worker that waits to be given work is idle, and no lock holds it up.
    (Other, InFutex, &[
        "pthread_cond_", "__pthread_cond_", "___pthread_cond_", "pthread_join", "__pthread_clockjoin", "runtime.notesleep",
        "runtime.notetsleep", "std::thread::park", "std::sys::sync::condvar", "std::sync::poison::condvar",
    ]),
    (Lock, InFutex, &FUTEX),
    (Disk, Uninterruptible, &[
        "vfs_read", "vfs_write", "filemap_fault", "path_openat", "iterate_dir", "ext4_", "xfs_", "btrfs_", "f2fs_",
    ]),
];

fn has_any(functions: &[&str], beginnings: &[&str]) -> bool {
    let begins = |function: &&str| {
        beginnings
            .iter()
            .any(|beginning| function.starts_with(beginning))
    };
    functions.iter().any(begins)
}

/// Only the kernel's functions count, but for the rules on futexes.
pub fn reason(kernel: &[&str], user: &[&str], is_uninterruptible: bool) -> BlockReason {
    let applies = |(_, condition, beginnings): &&(BlockReason, Condition, &[&str])| match condition
    {
        Always => has_any(kernel, beginnings),
        Uninterruptible => is_uninterruptible && has_any(kernel, beginnings),
        InFutex => {
            has_any(kernel, &FUTEX) && (has_any(user, beginnings) || has_any(kernel, beginnings))
        }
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
            ("", "", true, Other),
        ] {
            let [kernel, user] =
                [kernel, user].map(|names| Vec::from_iter(names.split_whitespace()));
            assert_eq!(
                reason(&kernel, &user, is_uninterruptible),
                expected,
                "{kernel:?} {user:?}"
            );
        }
    }
}
