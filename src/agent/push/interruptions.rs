//! What ends the pushing with one set of settings: a reload that changes them, or the agent's end.

use std::sync::Arc;

use tokio::sync::watch;

use super::Pushes;
use crate::agent::settings::{ActiveSettings, SettingsWatch};

#[derive(Clone, Copy, PartialEq)]
pub enum Interruption {
    Reload,
    Stop,
}

/// Whether one push differs between the old settings and the new.
pub type Differs = fn(&Pushes, &Pushes) -> bool;

pub struct Interruptions {
    settings: SettingsWatch,
    differs: Differs,
    pub in_use: Arc<ActiveSettings>,
    /// It closes when the agent stops. `None` from then on, since nothing interrupts the last push.
    running: Option<watch::Receiver<()>>,
}

impl Interruptions {
    pub fn new(settings: SettingsWatch, differs: Differs, running: watch::Receiver<()>) -> Self {
        let in_use = settings.borrow().clone();
        Self {
            settings,
            differs,
            in_use,
            running: Some(running),
        }
    }

    /// After a reload, `in_use` has the new settings.
    pub async fn next(&mut self) -> Interruption {
        let Some(running) = &mut self.running else {
            return std::future::pending().await;
        };
        let old = &self.in_use;
        let differs = self.differs;
        let has_changed =
            |new: &Arc<ActiveSettings>| differs(&old.pushes, &new.pushes) || new.node != old.node;
        let interruption = tokio::select! {
            biased;
            Ok(_) = self.settings.wait_for(has_changed) => Interruption::Reload,
            _ = running.changed() => Interruption::Stop,
        };
        match interruption {
            Interruption::Reload => self.in_use = self.settings.borrow().clone(),
            Interruption::Stop => self.running = None,
        }
        interruption
    }

    /// Runs `work`, unless an interruption comes first.
    pub async fn unless<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Interruption> {
        tokio::select! {
            biased;
            interruption = self.next() => Err(interruption),
            output = work => Ok(output),
        }
    }
}
