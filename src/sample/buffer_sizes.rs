//! How large a session's rings and AUX buffers are.

use perf_event_open_sys::bindings::PERF_SAMPLE_STACK_USER;

use super::plan::{EventPlan, Output};
use super::stacks::sample_bytes;
use crate::host::Host;

/// The buffers of one session share this much, within the bounds for each.
const BUFFER_MEMORY: u64 = 8 << 20;
const SMALLEST_BUFFER: u64 = 32 << 10;
const LARGEST_BUFFER: u64 = 2 << 20;
const SMALLEST_AUX_BUFFER: usize = 64 << 10;
/// Room for the records of a burst of new processes.
const SIDE_BAND_BYTES: u64 = 128 << 10;
/// A ring for copies of the stack holds at least about this many, however many CPUs there are.
const LEAST_COPIES: u64 = 15;
/// The copies a second that any session may take on one CPU.
const LEAST_COPY_RATE: u64 = 1000;
const LARGEST_RING_FOR_COPIES: u64 = 4 << 20;

#[derive(Clone, Copy, Default)]
pub struct BufferSizes {
    pub ring: usize,
    pub aux: usize,
    /// If samples copy the stack: the ring for the other records, and the samples a second that may have whole copies.
    pub side_band_ring: usize,
    pub copies_per_second: u64,
}

impl BufferSizes {
    /// For each of so many sampled CPUs.
    pub fn of(plan: &EventPlan, host: &Host, cpus: usize) -> Self {
        let share = BUFFER_MEMORY / cpus.max(1) as u64;
        let within = |wanted: u64, most: u64| {
            let most = most.min(host.buffer_limit()).max(SMALLEST_BUFFER);
            1 << wanted.clamp(SMALLEST_BUFFER, most).ilog2()
        };
        let size = |wanted| within(wanted, share.min(LARGEST_BUFFER));
        let first = plan.events.first().cloned().unwrap_or_default();
        if first.output != Output::Ring {
            return Self {
                ring: size(SIDE_BAND_BYTES),
                aux: SMALLEST_AUX_BUFFER.max(size(plan.bytes_per_second)),
                ..Self::default()
            };
        }
        if !first.attr.samples(PERF_SAMPLE_STACK_USER) {
            return Self {
                ring: size(SIDE_BAND_BYTES + plan.bytes_per_second / 2),
                ..Self::default()
            };
        }
        let record = sample_bytes(&first.attr);
        let least = (LEAST_COPIES * record).next_power_of_two();
        let most = share.min(LARGEST_RING_FOR_COPIES).max(least);
        Self {
            ring: within(least.max(plan.bytes_per_second), most),
            aux: 0,
            side_band_ring: size(SIDE_BAND_BYTES),
            // A sampling rate wavers, most of all while the kernel adjusts the period to a frequency.
            copies_per_second: (2 * (plan.bytes_per_second / record)).max(LEAST_COPY_RATE),
        }
    }
}
