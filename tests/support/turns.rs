//! Tests run side by side, but for those that need the machine to themselves.
//!
//! A session sees every process. So a neighbour that floods a CPU with calls or switches fills its rings, makes it rest or
//! cuts its stack copies short, and the agent then rightly reports other figures than a test expects.

use std::fs::File;

use super::scratch;

thread_local! {
    /// Each test has a thread of its own, and holds its share until that ends.
    static SHARE: File = {
        let file = File::create(scratch("machine.lock")).unwrap();
        file.lock_shared().unwrap();
        file
    };
}

/// Waits while another test is alone. Whatever starts a process or makes a folder calls it.
pub(super) fn share_the_machine() {
    // A test's thread is named by its path. One that the test starts has the test's turn.
    let thread = std::thread::current();
    if thread.name().is_some_and(|name| name.contains("::")) {
        SHARE.with(|_| ());
    }
}

/// No other test works while this is held.
pub struct Alone(());

pub fn alone() -> Alone {
    SHARE.with(|file| file.lock().unwrap());
    Alone(())
}

impl Drop for Alone {
    fn drop(&mut self) {
        SHARE.with(|file| file.lock_shared().unwrap());
    }
}
