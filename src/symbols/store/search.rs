//! A job that reads one file for itself and keeps nothing, such as a search for functions to probe.

use std::sync::mpsc;

use crate::symbols::ModuleKey;
use crate::symbols::budget::Account;
use crate::symbols::open::OpenFile;
use crate::symbols::settings::Context;

/// It is given the open files, one of which may be the one.
type Work = Box<dyn FnOnce(&Context, &[OpenFile], &ModuleKey) + Send>;

pub struct Search {
    pub key: ModuleKey,
    pub work: Work,
}

impl Search {
    pub const ACCOUNT: Account = Account::Cgroup(None);

    /// The channel closes if no answer will come.
    pub fn new<T: Send + 'static>(
        key: ModuleKey,
        work: impl FnOnce(&Context, &[OpenFile], &ModuleKey) -> T + Send + 'static,
    ) -> (Self, mpsc::Receiver<T>) {
        let (reply, answer) = mpsc::sync_channel(1);
        let work: Work = Box::new(move |context, candidates, key| {
            let _ = reply.try_send(work(context, candidates, key));
        });
        (Self { key, work }, answer)
    }
}
