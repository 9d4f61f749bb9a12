//! The page: its embedded files, and the JSON that they draw. Names reach the page only as JSON strings.

mod details;
mod flames;
mod measures;
mod overview;
mod stacks;
mod status;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::SystemTime;

use serde::Serialize;

use super::units::unix_seconds;
use crate::model::{Detail, FinishedRun, Labels, Profile};
pub use flames::flames;
pub use overview::{CgroupState, Cores, Situation, overview};
pub use stacks::Stacks;
pub use status::status;

pub struct File {
    pub route: &'static str,
    pub content_type: &'static str,
    pub text: &'static str,
}

const HTML: &str = include_str!("assets/index.html");
const STYLE: &str = include_str!("assets/page.css");
/// Each file uses only those before it, apart from `navigate`.
const SCRIPT: &str = concat!(
    "\"use strict\";\n",
    include_str!("assets/format.js"),
    include_str!("assets/view.js"),
    include_str!("assets/elements.js"),
    include_str!("assets/profile.js"),
    include_str!("assets/flames.js"),
    include_str!("assets/functions.js"),
    include_str!("assets/cachelines.js"),
    include_str!("assets/overview.js"),
    include_str!("assets/timeline.js"),
    include_str!("assets/measures.js"),
    include_str!("assets/feed.js"),
    include_str!("assets/main.js"),
);

pub const FILES: [File; 3] = [
    File {
        route: "/",
        content_type: "text/html; charset=utf-8",
        text: HTML,
    },
    File {
        route: "/page.js",
        content_type: "text/javascript; charset=utf-8",
        text: SCRIPT,
    },
    File {
        route: "/page.css",
        content_type: "text/css; charset=utf-8",
        text: STYLE,
    },
];
/// The files' `Content-Security-Policy`.
pub const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

type LabelMap<'a> = BTreeMap<&'a str, &'a str>;

fn label_map(labels: &Labels) -> LabelMap<'_> {
    labels.iter().collect()
}

/// The time that an answer really describes.
#[derive(Clone, Copy, Serialize)]
pub struct Coverage {
    #[serde(serialize_with = "as_unix_seconds")]
    pub from: SystemTime,
    #[serde(serialize_with = "as_unix_seconds")]
    pub until: SystemTime,
    /// How much of it was sampled.
    pub seconds: f64,
    pub detail: Detail,
}

fn as_unix_seconds<S: serde::Serializer>(time: &SystemTime, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_f64(unix_seconds(*time))
}

impl Coverage {
    pub fn of_profile(profile: &Profile) -> Self {
        Self {
            from: profile.start,
            until: profile.end,
            seconds: profile.duration.as_secs_f64(),
            detail: profile.detail,
        }
    }

    fn of_run(run: &FinishedRun) -> Self {
        Self {
            from: run.time.start,
            until: run.time.end(),
            seconds: run.time.covered().as_secs_f64(),
            detail: run.detail,
        }
    }
}

/// The page as one file, with one profile in it.
pub fn write_standalone(out: &mut impl Write, title: &str, stacks: &Stacks) -> io::Result<()> {
    const LINKED_FILES: &str =
        "<link rel=\"stylesheet\" href=\"page.css\">\n<script src=\"page.js\" defer></script>";
    let nonce = format!("{:032x}", fastrand::u128(..));
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:"
    );
    // Without a `<`, no name can end the element.
    let data = serde_json::to_string(&(title, stacks))?.replace('<', "\\u003c");
    let embedded = format!(
        "<meta http-equiv=\"Content-Security-Policy\" content=\"{policy}\">\n\
         <style nonce=\"{nonce}\">\n{STYLE}</style>\n\
         <script id=\"embedded\" type=\"application/json\">{data}</script>\n\
         <script type=\"module\" nonce=\"{nonce}\">\n{SCRIPT}</script>"
    );
    out.write_all(HTML.replacen(LINKED_FILES, &embedded, 1).as_bytes())
}
