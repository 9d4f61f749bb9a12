//! `diff`: two profiles, and the functions that grew from one to the other.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::time::Duration;

use flate2::read::MultiGzDecoder;
use reqwest::Url;

use super::output::Output;
use super::{Failure, Outcome, client};
use crate::config::Config;
use crate::decode::{folded, pprof};
use crate::export::comparison;
use crate::export::page::{self, Stacks};
use crate::history::{Comparison, Normalization};
use crate::model::Profile;
use crate::sample::Replay;

/// For a pprof or folded profile, after gunzip.
const MAX_BYTES: u64 = 256 << 20;
const MAX_PPROF_BYTES: usize = 64 << 20;
/// A URL may have `seconds=600`.
const TIMEOUT: Duration = Duration::from_secs(660);
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const PERF_MAGIC: &[u8; 8] = b"PERFILE2";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    Html,
}

#[derive(clap::Args)]
pub struct Diff {
    /// A pprof, folded or perf.data file, or a /profiles URL
    old: String,
    /// The same, for the side whose growth is shown
    new: String,
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
    /// What each side's weights are divided by
    #[arg(
        long,
        default_value = "share",
        alias = "normalise",
        ignore_case = true,
        value_name = "BY"
    )]
    normalize: Normalization,
    /// How many functions the table shows that grew, and that shrank
    #[arg(long, default_value_t = 20, value_name = "N")]
    top: usize,
    #[command(flatten)]
    output: Output,
}

fn read_all(reader: impl Read) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let read = reader.take(MAX_BYTES + 1).read_to_end(&mut bytes);
    if read.map_err(|error| error.to_string())? as u64 > MAX_BYTES {
        return Err(format!(
            "it is larger than the limit of {} MiB",
            MAX_BYTES >> 20
        ));
    }
    Ok(bytes)
}

fn decode(mut bytes: Vec<u8>) -> Result<Profile, String> {
    if bytes.starts_with(&GZIP_MAGIC) {
        bytes = read_all(MultiGzDecoder::new(&*bytes))?;
    }
    if bytes.starts_with(&[0xff, 0xfe]) || bytes.starts_with(&[0xfe, 0xff]) {
        return Err("it is UTF-16 text; save it as UTF-8".into());
    }
    // A pprof profile's first string is empty, so it has a zero byte.
    if !bytes.contains(&0) {
        return folded::parse(&String::from_utf8_lossy(&bytes));
    }
    if bytes.len() > MAX_PPROF_BYTES {
        return Err(format!(
            "it is larger than pprof's limit of {} MiB",
            MAX_PPROF_BYTES >> 20
        ));
    }
    pprof::parse(&bytes)
        .map_err(|cause| format!("it is not pprof, folded stacks or perf.data ({cause})"))
}

fn is_recording(head: &[u8]) -> bool {
    let mut magic = [0; PERF_MAGIC.len()];
    head.starts_with(PERF_MAGIC)
        || (MultiGzDecoder::new(head).read_exact(&mut magic).is_ok() && magic == *PERF_MAGIC)
}

/// The profile of a recording's first event that has samples.
fn read_recording(path: &Path) -> Result<Profile, String> {
    let replay = Replay {
        paths: &[path.into()],
        config: &Config::default(),
        top: None,
        symfs: "/".into(),
        symbols: None,
        firmware: None,
        cachelines: false,
    };
    let runs = replay.run()?.runs;
    for problem in runs.iter().flat_map(|one| &one.run.problems) {
        tracing::warn!("{problem}");
    }
    let mut profiles = runs
        .iter()
        .filter_map(|one| Profile::of_run(&one.name.as_str().into(), &one.run));
    let profile = profiles.find(|profile| !profile.rows.is_empty());
    profile.ok_or_else(|| format!("{}: it has no samples of functions", path.display()))
}

fn read_file(path: &Path) -> Result<Profile, String> {
    const HEAD: usize = 64 << 10;
    let about_file = |cause: String| format!("{}: {cause}", path.display());
    if path.is_dir() {
        return read_recording(path);
    }
    let file = File::open(path).map_err(|error| about_file(error.to_string()))?;
    let mut reader = BufReader::with_capacity(HEAD, file);
    if reader.fill_buf().is_ok_and(is_recording) {
        if !path.is_file() {
            return Err(about_file(
                "a perf.data must be a file here, and not a pipe".into(),
            ));
        }
        return read_recording(path);
    }
    read_all(reader).and_then(decode).map_err(about_file)
}

/// Whichever format the URL names, pprof is asked for, since it has the samples and the build ids.
fn fetch(mut url: Url) -> Result<Profile, Failure> {
    let shown = client::shown(&url);
    if url.query_pairs().any(|(key, _)| key == "format") {
        let pairs = url.query_pairs().into_owned();
        let others: Vec<_> = pairs.filter(|(key, _)| key != "format").collect();
        url.query_pairs_mut().clear().extend_pairs(others);
    }
    let body = client::runtime()?.block_on(client::get(url, TIMEOUT));
    let body = body.map_err(|error| error.context(shown.clone()))?;
    decode(body).map_err(|cause| Failure::Input(format!("{shown}: {cause}")))
}

/// Returns it with what to call it.
fn load(side: &str) -> Result<(Profile, String), Failure> {
    match Url::parse(side) {
        Ok(url) if ["http", "https"].contains(&url.scheme()) => {
            let name = client::shown(&url).into();
            Ok((fetch(url)?, name))
        }
        _ => Ok((
            read_file(side.as_ref()).map_err(Failure::Input)?,
            side.into(),
        )),
    }
}

impl Diff {
    pub fn run(self) -> Outcome {
        self.output.check(self.format != Format::Html)?;
        let (old, old_name) = load(&self.old)?;
        let (new, new_name) = load(&self.new)?;
        let compared = Comparison::new(old, new, self.normalize).map_err(Failure::Input)?;
        self.output.write(|out| match self.format {
            Format::Table => comparison::write_table(out, &compared, self.top),
            Format::Json => comparison::write_json(out, &compared),
            Format::Html => {
                let title = format!("{new_name} against {old_name}");
                page::write_standalone(out, &title, &Stacks::of_comparison(&compared))
            }
        })
    }
}
