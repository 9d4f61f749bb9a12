//! Events on single threads, which see the end of a pair whose CPU is not traced.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;

use perf_event_open_sys::bindings::{PERF_COUNT_SW_DUMMY, PERF_SAMPLE_TID, PERF_SAMPLE_TIME};

use super::pairs::{End, Start};
use super::pipeline::{Change, Dispatcher};
use super::plan::FollowedBy;
use crate::decode::record::{self, Record};
use crate::kernel::{Event, Node, Ring, Target, monotonic_nanoseconds};
use crate::model::{Attr, Flag, Pid};

/// Past this the oldest gives way. It is most likely an idle worker's.
const MAX_FOLLOWERS: usize = 128;

struct Follower {
    tid: Pid,
    attr: Attr,
    ring: Ring,
    event: Box<dyn Event>,
}

impl Follower {
    /// What its first record tells, with that record's time.
    fn first_record(&mut self) -> Option<(u64, End)> {
        let mut first = None;
        self.ring.drain(|bytes| {
            if first.is_none()
                && let Some(time) = record::time(&self.attr, bytes)
            {
                first = match record::parse(&self.attr, bytes) {
                    // It was running all along, so it waited for nothing.
                    Some(Record::Switch { running: None, .. }) => Some((time, End::Void)),
                    Some(Record::Switch { .. } | Record::Sample(_)) => Some((time, End::At(time))),
                    _ => None,
                };
            }
        });
        first
    }
}

pub struct Followers {
    node: Node,
    followed_by: FollowedBy,
    /// The scheduler's tracepoints give the ids of the node's pid namespace, which the agent may not be in.
    knows_kernel_ids: bool,
    /// The oldest first.
    open: VecDeque<Follower>,
    /// Opening the node's first event on any thread waits for every CPU, which is too long for a slice.
    _first_thread_event: Option<Box<dyn Event>>,
}

impl Followers {
    pub fn new(node: &Node, followed_by: FollowedBy) -> Self {
        let idle = Attr::software(PERF_COUNT_SW_DUMMY).with(&[Flag::Disabled, Flag::ExcludeKernel]);
        let open_idle = || node.kernel.open(&idle, Target::Thread(0, None), None).ok();
        Self {
            node: node.clone(),
            followed_by,
            knows_kernel_ids: !node.host.privilege().pid_namespace,
            open: VecDeque::new(),
            _first_thread_event: node.overhead.has_budget().then(open_idle).flatten(),
        }
    }

    fn open_one(&self, tid: Pid, start: &Start) -> io::Result<Follower> {
        if !self.knows_kernel_ids && matches!(self.followed_by, FollowedBy::SwitchIn) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let mut attr = match &self.followed_by {
            FollowedBy::SwitchIn => {
                Attr::software(PERF_COUNT_SW_DUMMY).with(&[Flag::ContextSwitch])
            }
            FollowedBy::Tracepoints(ends) => ends[usize::from(start.end_event)],
        };
        attr.sample_type = (PERF_SAMPLE_TID | PERF_SAMPLE_TIME).into();
        attr.clockid = libc::CLOCK_MONOTONIC;
        attr.wakeup = 1;
        let attr = attr.with(&[Flag::SampleIdAll, Flag::UseClockid, Flag::Watermark]);
        let event = self
            .node
            .kernel
            .open(&attr, Target::Thread(tid, None), None)?;
        let smallest_ring = 0;
        let ring = Ring::map(&*event, smallest_ring)?;
        Ok(Follower {
            tid,
            attr,
            ring,
            event,
        })
    }

    /// The thread's CPU must still be traced, so that an end which comes meanwhile is seen there.
    pub fn follow(&mut self, tid: Pid, start: &Start, dispatcher: &mut Dispatcher) {
        self.open.retain(|follower| follower.tid != tid);
        let given_up = match self.open_one(tid, start) {
            Ok(follower) => {
                self.open.push_back(follower);
                let is_full = self.open.len() > MAX_FOLLOWERS;
                self.open.pop_front_if(|_| is_full).map(|oldest| oldest.tid)
            }
            Err(_) => Some(tid),
        };
        if let Some(tid) = given_up {
            let now = monotonic_nanoseconds();
            dispatcher.schedule(now, Change::Followed(tid, End::Unseen(now)));
        }
    }

    /// Closes those that have seen their end.
    pub fn drain(&mut self, dispatcher: &mut Dispatcher) {
        self.open.retain_mut(|follower| {
            let Some((time, end)) = follower.first_record() else {
                return true;
            };
            dispatcher.schedule(time, Change::Followed(follower.tid, end));
            false
        });
    }

    pub fn wakeups(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.open.iter().map(|follower| follower.event.wakeup())
    }
}
