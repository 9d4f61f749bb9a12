//! The parameters of `/profiles` and of the page's routes.

use std::str::FromStr;
use std::time::{Duration, SystemTime};

use clap::ValueEnum;
use serde::Deserialize;

use crate::export::units;
use crate::history::{Filter, Normalization, Split, TimeSpan, parse_time};

/// The longest that a request may wait for runs.
const MAX_SECONDS: f64 = 600.0;

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum ProfileFormat {
    #[default]
    Pprof,
    Folded,
    Json,
    Stacks,
}

/// As they are written. One with no value is the same as one that is left out.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Parameters {
    cgroup: String,
    format: String,
    from: String,
    until: String,
    seconds: String,
    pid: String,
    process: String,
    thread: String,
    reason: String,
    by: String,
    base_cgroup: String,
    base_from: String,
    base_until: String,
    normalize: String,
}

/// Which of a session's runs a profile is made from.
#[derive(Clone, Copy, PartialEq)]
pub enum Runs {
    /// The last, or the session's window.
    Latest,
    Within(TimeSpan),
    /// Those that end in this time from now.
    Next(Duration),
}

/// What a profile is compared with.
pub struct Base {
    pub runs: Runs,
    pub filter: Filter,
    pub normalization: Normalization,
}

pub struct ProfileQuery {
    pub session: String,
    pub format: ProfileFormat,
    pub runs: Runs,
    pub filter: Filter,
    pub split: Option<Split>,
    pub base: Option<Base>,
}

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn choice<T: ValueEnum>(key: &str, text: &str) -> Result<Option<T>, String> {
    let chosen = given(text).map(|text| T::from_str(text, true)).transpose();
    chosen.map_err(|_| {
        let all = T::value_variants().iter().filter_map(T::to_possible_value);
        let words: Vec<_> = all.map(|one| one.get_name().to_owned()).collect();
        format!("{key}: {text:?} is not one of {}", words.join(", "))
    })
}

fn number<T: FromStr>(key: &str, text: &str) -> Result<Option<T>, String> {
    let parsed = given(text).map(|text| text.trim().parse()).transpose();
    parsed.map_err(|_| format!("{key}: {text:?} is not a number in range"))
}

/// Without `from` it begins with the oldest run, and without `until` it ends now. `prefix` begins both keys.
fn span(prefix: &str, from: &str, until: &str) -> Result<Option<TimeSpan>, String> {
    if from.is_empty() && until.is_empty() {
        return Ok(None);
    }
    let now = SystemTime::now();
    let time = |key: &str, text: &str| {
        let parsed = given(text).map(|text| parse_time(text, now)).transpose();
        parsed.map_err(|cause| format!("{prefix}{key}: {cause}"))
    };
    let from = time("from", from)?.unwrap_or(SystemTime::UNIX_EPOCH);
    let until = time("until", until)?.unwrap_or(now);
    if from >= until {
        let [from, until] = [from, until].map(units::time);
        return Err(format!(
            "{prefix}from ({from}) is not before {prefix}until ({until})"
        ));
    }
    Ok(Some(TimeSpan { from, until }))
}

impl Parameters {
    pub fn cgroup(&self) -> String {
        Filter::of_cgroup(&self.cgroup).cgroup
    }

    pub fn span(&self) -> Result<Option<TimeSpan>, String> {
        span("", &self.from, &self.until)
    }

    pub fn seconds(&self) -> Result<Option<Duration>, String> {
        match number::<f64>("seconds", &self.seconds)? {
            None => Ok(None),
            Some(seconds) if seconds > 0.0 && seconds <= MAX_SECONDS => {
                Ok(Some(Duration::from_secs_f64(seconds)))
            }
            Some(_) => Err(format!(
                "seconds: must be above 0 and at most {MAX_SECONDS}"
            )),
        }
    }

    fn runs(&self) -> Result<Runs, String> {
        match (self.span()?, self.seconds()?) {
            (None, None) => Ok(Runs::Latest),
            (Some(span), None) => Ok(Runs::Within(span)),
            (None, Some(time)) => Ok(Runs::Next(time)),
            (Some(_), Some(_)) => Err("give seconds, or from and until, but not both".into()),
        }
    }

    fn filter(&self, cgroup: &str) -> Result<Filter, String> {
        Ok(Filter {
            pid: number("pid", &self.pid)?,
            process: given(&self.process).map(String::from),
            thread: given(&self.thread).map(String::from),
            reason: choice("reason", &self.reason)?,
            ..Filter::of_cgroup(cgroup)
        })
    }

    /// What is not given of it is as in the profile itself.
    fn base(&self, runs: Runs) -> Result<Option<Base>, String> {
        let span = span("base_", &self.base_from, &self.base_until)?;
        if span.is_none() && self.base_cgroup.is_empty() {
            return Ok(None);
        }
        Ok(Some(Base {
            runs: span.map_or(runs, Runs::Within),
            filter: self.filter(given(&self.base_cgroup).unwrap_or(&self.cgroup))?,
            normalization: choice("normalize", &self.normalize)?.unwrap_or(Normalization::Share),
        }))
    }

    pub fn profile_query(&self, session: String) -> Result<ProfileQuery, String> {
        let runs = self.runs()?;
        let query = ProfileQuery {
            session,
            format: choice("format", &self.format)?.unwrap_or_default(),
            runs,
            filter: self.filter(&self.cgroup)?,
            split: choice("by", &self.by)?,
            base: self.base(runs)?,
        };
        if query.base.is_some() && query.format != ProfileFormat::Stacks {
            return Err("only format=stacks has a base; use `pmuscope diff` on two URLs".into());
        }
        Ok(query)
    }
}
