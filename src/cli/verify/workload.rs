//! The workloads of `doctor --verify`. Each runs in a process of its own, so that the agent's threads are not in its counts.

use std::hint::black_box;
use std::io::{self, BufRead, BufReader, Write};
use std::num::NonZeroU64;
use std::process::{Child, ChildStdout, Command, Stdio};

use clap::ValueEnum;
use rustix::param::page_size;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::cli::Outcome;
use crate::kernel::{INSTRUCTIONS_IN_A_ROUND, spin};

const ROUNDS: NonZeroU64 = NonZeroU64::new(100_000_000).unwrap();
pub const INSTRUCTIONS: u64 = INSTRUCTIONS_IN_A_ROUND * ROUNDS.get();
pub const PAGE_FAULTS: usize = 4000;
/// `heavy` runs so many times as long as `light`.
pub const HEAVY_TIMES: u64 = 3;
/// Each step of a chase is in a cache line of its own, even where lines are 128 bytes.
const STEP_WORDS: usize = 16;
const NEAR_BYTES: usize = 8 << 10;
/// Several times the largest cache that one core can reach.
const FAR_BYTES: usize = 512 << 20;

#[derive(Clone, Copy, ValueEnum)]
pub enum Work {
    Instructions,
    PageFaults,
    Split,
    NearChase,
    FarChase,
}

#[inline(never)]
pub fn heavy(rounds: NonZeroU64) {
    spin(rounds.saturating_mul(const { NonZeroU64::new(HEAVY_TIMES).unwrap() }));
}

#[inline(never)]
pub fn light(rounds: NonZeroU64) {
    spin(rounds);
}

/// The lengths vary, so that the two cannot keep step with the samples.
fn split() -> ! {
    loop {
        let rounds = NonZeroU64::MIN.saturating_add(fastrand::u64(100_000..300_000));
        heavy(rounds);
        light(rounds);
    }
}

fn touch_pages(memory: &mut [u8]) {
    for page in memory.chunks_mut(page_size()) {
        page[0] = 1;
    }
    black_box(memory);
}

/// Each step holds the place of the next. The order is that of a full-period generator, which no prefetcher follows.
fn ring_of_steps(bytes: usize) -> Vec<usize> {
    const MULTIPLIER: usize = 0x2545_F491;
    let steps = bytes / (STEP_WORDS * size_of::<usize>());
    let mut words = vec![0; steps * STEP_WORDS];
    for step in 0..steps {
        words[step * STEP_WORDS] =
            (step.wrapping_mul(MULTIPLIER).wrapping_add(1) % steps) * STEP_WORDS;
    }
    words
}

#[inline(never)]
fn chase(words: &[usize]) -> ! {
    let mut place = 0;
    loop {
        place = words[place];
        // Without a use of its result, the loop would be compiled to an empty one.
        if place == usize::MAX {
            black_box(place);
        }
    }
}

/// Says that a step is done, and waits to be told to take the next.
fn await_order() -> io::Result<()> {
    writeln!(io::stdout())?;
    match io::stdin().read_line(&mut String::new())? {
        0 => Err(io::ErrorKind::BrokenPipe.into()),
        _ => Ok(()),
    }
}

#[derive(clap::Args)]
pub struct Workload {
    work: Work,
}

impl Workload {
    pub fn run(self) -> Outcome {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        match self.work {
            Work::Instructions => {
                await_order()?;
                spin(ROUNDS);
            }
            Work::PageFaults => {
                rustix::thread::disable_transparent_huge_pages(true)?;
                let mut memory = vec![0; PAGE_FAULTS * page_size()];
                await_order()?;
                touch_pages(&mut memory);
            }
            Work::Split => {
                await_order()?;
                split();
            }
            Work::NearChase | Work::FarChase => {
                let bytes = if matches!(self.work, Work::NearChase) {
                    NEAR_BYTES
                } else {
                    FAR_BYTES
                };
                let words = ring_of_steps(bytes);
                await_order()?;
                chase(&words);
            }
        }
        Ok(await_order()?)
    }
}

/// A workload's process, which ends when this is dropped.
pub struct Running {
    child: Child,
    reports: BufReader<ChildStdout>,
}

impl Running {
    /// Returns when it is ready to begin.
    pub fn prepare(work: Work) -> io::Result<Self> {
        let name = work
            .to_possible_value()
            .ok_or(io::ErrorKind::InvalidInput)?;
        let mut child = Command::new("/proc/self/exe")
            .args(["workload", name.get_name()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let reports = BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        let mut running = Self { child, reports };
        running.await_step()?;
        Ok(running)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn begin(&mut self) -> io::Result<()> {
        writeln!(self.child.stdin.as_ref().ok_or(io::ErrorKind::BrokenPipe)?)
    }

    /// A split or a chase never ends.
    pub fn await_step(&mut self) -> io::Result<()> {
        match self.reports.read_line(&mut String::new())? {
            0 => Err(io::Error::other(
                "the workload ended early, perhaps for lack of memory",
            )),
            _ => Ok(()),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chase_visits_every_step() {
        let words = ring_of_steps(NEAR_BYTES);
        let places = std::iter::successors(Some(words[0]), |place| Some(words[*place]));
        assert_eq!(
            places.take_while(|place| *place != 0).count() + 1,
            words.len() / STEP_WORDS
        );
    }
}
