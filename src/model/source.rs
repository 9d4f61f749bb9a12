//! The state of a group or session, and what an operator can do about it.

use super::Text;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Ok,
    Degraded,
    Unsupported,
    Denied,
    Failed,
}

/// Why a source, or a part of it, does not work.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Problem {
    pub state: State,
    pub cause: String,
    pub remedy: String,
}

impl Problem {
    pub fn new(state: State, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            state,
            cause: cause.into(),
            remedy: remedy.into(),
        }
    }

    pub fn unsupported(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(State::Unsupported, cause, remedy)
    }

    pub fn degraded(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(State::Degraded, cause, remedy)
    }

    pub fn paused() -> Self {
        Self::degraded(
            "collection is paused",
            "resume it with SIGUSR2, or remove `paused` from the config",
        )
    }

    #[must_use]
    pub fn about(mut self, subject: impl std::fmt::Display) -> Self {
        self.cause = format!("{subject}: {}", self.cause);
        self
    }
}

impl std::fmt::Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", super::printable(&self.cause), self.remedy)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Source {
    pub name: Text,
    /// `group`, `session`, `runtime`, or `service` for the push and the API server.
    pub role: &'static str,
    pub state: State,
    /// How it works here, in a few words.
    pub detail: String,
    pub problems: Vec<Problem>,
}

impl Source {
    /// A source that yields anything is at worst degraded; one that yields nothing has its worst problem's state.
    pub fn new(
        role: &'static str,
        name: Text,
        working: bool,
        detail: String,
        problems: Vec<Problem>,
    ) -> Self {
        let state = match problems.iter().map(|problem| problem.state).max() {
            None => State::Ok,
            Some(_) if working => State::Degraded,
            Some(worst) => worst,
        };
        Self {
            name,
            role,
            state,
            detail,
            problems,
        }
    }
}
