//! The command that `profile` runs. It starts stopped, so that its first instruction is sampled too.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process, waitpid};

use crate::cli::{Failure, Outcome};
use crate::model::printable;

/// The statuses that shells give.
pub const NOT_FOUND: u8 = 127;
pub const NOT_RUNNABLE: u8 = 126;
const KILLED_BY: i32 = 128;
/// How long a command has to end after Ctrl-C, and then after SIGTERM.
const GRACE: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Launch {
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Launch {
    pub fn run(self) -> Outcome {
        kill_process(getpid(), Signal::STOP)?;
        let error = Command::new(&self.command[0])
            .args(&self.command[1..])
            .exec();
        let name = printable(&self.command[0].to_string_lossy());
        eprintln!("error: cannot run {name}: {error}");
        Err(Failure::Status(match error.kind() {
            io::ErrorKind::NotFound => NOT_FOUND,
            _ => NOT_RUNNABLE,
        }))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Stopped,
    Running,
    Ended(u8),
}

/// One that was never let run is killed when this is dropped.
pub struct Child {
    pid: Pid,
    state: State,
}

impl Child {
    pub fn launch(command: &[OsString], stdout: Stdio) -> io::Result<Self> {
        let mut launcher = Command::new("/proc/self/exe");
        launcher.args(["launch", "--"]).args(command).stdout(stdout);
        let mut child = Self {
            pid: Pid::from_child(&launcher.spawn()?),
            state: State::Stopped,
        };
        child.wait(WaitOptions::UNTRACED);
        Ok(child)
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get().cast_unsigned()
    }

    fn wait(&mut self, options: WaitOptions) {
        let status_of = |status: WaitStatus| {
            let killed = status.terminating_signal().map(|signal| KILLED_BY + signal);
            status.exit_status().or(killed)
        };
        if let Ok(Some((_, status))) = waitpid(Some(self.pid), options)
            && let Some(status) = status_of(status)
        {
            self.state = State::Ended(status as u8);
        }
    }

    pub fn release(&mut self) {
        if self.state == State::Stopped {
            let _ = kill_process(self.pid, Signal::CONT);
            self.state = State::Running;
        }
    }

    /// `None` until it has ended.
    pub fn status(&mut self) -> Option<u8> {
        if self.state == State::Running {
            self.wait(WaitOptions::NOHANG);
        }
        match self.state {
            State::Ended(status) => Some(status),
            State::Stopped | State::Running => None,
        }
    }

    pub async fn ended(&mut self) -> u8 {
        loop {
            if let Some(status) = self.status() {
                return status;
            }
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }

    /// A terminal has sent its Ctrl-C to the command too, but `kill` has not.
    pub fn end(&mut self) -> Option<u8> {
        if self.state == State::Stopped {
            return None;
        }
        for signal in [None, Some(Signal::TERM)] {
            if let (Some(signal), None) = (signal, self.status()) {
                let _ = kill_process(self.pid, signal);
            }
            let start = Instant::now();
            while self.status().is_none() && start.elapsed() < GRACE {
                std::thread::sleep(CHECK_INTERVAL);
            }
        }
        self.status()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.state == State::Stopped {
            let _ = kill_process(self.pid, Signal::KILL);
            self.wait(WaitOptions::empty());
        }
    }
}
