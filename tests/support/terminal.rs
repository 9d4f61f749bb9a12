//! A program in a pseudo-terminal, and what its screen shows.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Command;
use std::sync::{Arc, Mutex};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::{Process, eventually};

const ROWS: u16 = 40;
const COLUMNS: u16 = 140;

pub struct Terminal {
    process: Process,
    keyboard: File,
    parser: Arc<Mutex<vt100::Parser>>,
}

impl Terminal {
    pub fn start(words: &[&str]) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(openpt(flags).unwrap());
        unlockpt(&keyboard).unwrap();
        let size = Winsize {
            ws_row: ROWS,
            ws_col: COLUMNS,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        tcsetwinsize(&keyboard, size).unwrap();
        let device = || ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let mut command = Command::new("setsid");
        command.arg("--ctty").args(words).env("TERM", "xterm");
        let process = Process::of(command.stdin(device()).stdout(device()).stderr(device()));
        let parser = Arc::new(Mutex::new(vt100::Parser::new(ROWS, COLUMNS, 0)));
        let (mut display, shown) = (keyboard.try_clone().unwrap(), parser.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = display.read(&mut bytes) {
                shown.lock().unwrap().process(&bytes[..count]);
            }
        });
        Self {
            process,
            keyboard,
            parser,
        }
    }

    pub fn screen(&self) -> vt100::Screen {
        self.parser.lock().unwrap().screen().clone()
    }

    /// Returns the first line that holds.
    #[track_caller]
    pub fn wait_for_line(&self, what: &str, holds: impl Fn(&str) -> bool) -> String {
        eventually(what, || {
            let screen = self.screen();
            screen
                .rows(0, COLUMNS)
                .find(|line| holds(line))
                .ok_or(screen.contents())
        })
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        self.wait_for_line(text, |line| line.contains(text))
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    pub fn status(&mut self) -> Option<i32> {
        self.process.0.wait().unwrap().code()
    }
}
