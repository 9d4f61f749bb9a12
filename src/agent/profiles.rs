//! Finds the profile that a request asks for, or says why there is none.

use std::sync::Arc;

use super::query::{ProfileFormat, ProfileQuery, Runs};
use super::responses::RenderError;
use super::sources::SourceReader;
use crate::export::units;
use crate::history::{Filter, Interval, SessionHistory, TimeSpan, merge_stacks};
use crate::model::{Disclosure, Profile};

const EXCLUDED: &str = "the config excludes that cgroup from this session";

pub struct ProfileFinder<'a> {
    pub sources: &'a SourceReader,
    pub query: &'a ProfileQuery,
    /// The runs that the request has waited for.
    pub awaited: &'a [Arc<Interval>],
}

fn not_found(cause: impl Into<String>) -> RenderError {
    RenderError::NotFound(cause.into())
}

fn no_run_within(span: TimeSpan, history: &SessionHistory) -> RenderError {
    let [from, until] = [span.from, span.until].map(units::time);
    let kept = match (history.intervals.first(), history.intervals.last()) {
        (Some(first), Some(last)) => {
            let [start, end] = [first.time.start, last.time.end()].map(units::time);
            format!("its history reaches from {start} to {end}")
        }
        _ => "its history is empty".into(),
    };
    not_found(format!(
        "that session has no run from {from} to {until}; {kept}"
    ))
}

/// Fails unless the config has such a session.
pub fn check_session(sources: &SourceReader, session: &str) -> Result<(), RenderError> {
    let reports = sources.sessions();
    let sessions = reports.iter().map(|report| &report.source);
    let sessions = sessions.filter(|source| source.role == "session");
    let names: Vec<&str> = sessions.map(|source| &*source.name).collect();
    if names.contains(&session) {
        return Ok(());
    }
    let names = names.join(", ");
    Err(not_found(format!(
        "there is no such session; these are: {names}"
    )))
}

impl ProfileFinder<'_> {
    fn latest(&self, filter: &Filter) -> Result<Profile, RenderError> {
        let reports = self.sources.sessions();
        let latest = || reports.iter().filter_map(|report| report.latest.as_ref());
        let Some(runs) = latest().find(|runs| *runs.session == *self.query.session) else {
            let known: Vec<&str> = latest().map(|runs| &*runs.session).collect();
            return Err(not_found(format!(
                "that session has no finished run with a profile; these have: {}",
                known.join(", ")
            )));
        };
        let mut profile = runs.profile();
        if profile.excludes(&filter.cgroup) {
            return Err(not_found(EXCLUDED));
        }
        filter.narrow(&mut profile);
        Ok(profile)
    }

    /// `None` is the runs that were waited for.
    fn past(&self, span: Option<TimeSpan>, filter: &Filter) -> Result<Profile, RenderError> {
        let session = &*self.query.session;
        check_session(self.sources, session)?;
        let history = self.sources.history().sessions.remove(session);
        let history = history.ok_or_else(|| not_found("that session has no history"))?;
        let run = match span {
            Some(span) => merge_stacks(&span.select(&history.intervals), filter)
                .ok_or_else(|| no_run_within(span, &history))?,
            None => merge_stacks(self.awaited, filter).ok_or_else(|| {
                not_found(
                    "no run of that session ended in that time; wait for longer than its `every`",
                )
            })?,
        };
        let profile = Profile::of_run(&session.into(), &run);
        let profile = profile.ok_or_else(|| not_found("that session names no functions"))?;
        if profile.rows.is_empty()
            && filter.cgroup != "/"
            && let Some(live) = self.sources.live()
        {
            let path = filter.cgroup.as_str().into();
            if history.scopes.disclosure(&live.node.directory, Some(&path)) != Disclosure::Named {
                return Err(not_found(EXCLUDED));
            }
        }
        Ok(profile)
    }

    pub fn find(&self, runs: Runs, filter: &Filter) -> Result<Profile, RenderError> {
        let mut profile = match runs {
            Runs::Latest => self.latest(filter)?,
            Runs::Within(span) => self.past(Some(span), filter)?,
            Runs::Next(_) => self.past(None, filter)?,
        };
        // An idle cgroup has an empty profile of the last run. The page says why by itself.
        let may_be_empty = (runs == Runs::Latest && !filter.names_tasks())
            || self.query.format == ProfileFormat::Stacks;
        if profile.rows.is_empty() && !may_be_empty {
            let [from, until] = [profile.start, profile.end].map(units::time);
            return Err(not_found(format!(
                "the runs from {from} to {until} have no samples of that cgroup, process or thread"
            )));
        }
        if let Some(split) = self.query.split {
            split.apply(&mut profile);
        }
        Ok(profile)
    }
}
