//! Fetches debug files by build id from debuginfod servers, into a folder of bounded size.
//!
//! One thread downloads, a file at a time. The agent never waits for it: a file serves from the run after it came.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::{Condvar, Mutex};
use reqwest::{StatusCode, Url};

use super::budget::{Account, Pool};
use super::elf::Elf;
use super::image::Image;
use crate::model::{Map, printable};

const QUEUE_LENGTH: usize = 64;
const MAX_ATTEMPTS_KEPT: usize = 4096;
/// A file that no server had, or that could not be fetched, is not asked for again for this long.
const RETRY_AFTER: Duration = Duration::from_secs(600);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A server may have to unpack a package before it answers.
const LONGEST_SILENCE: Duration = Duration::from_secs(90);
const LONGEST_DOWNLOAD: Duration = Duration::from_secs(600);
const MAX_REDIRECTS: usize = 3;
/// Enough to read the headers of any file.
const HEADER_MEMORY: usize = 16 << 20;
const EXTENSION: &str = "debug";

#[derive(Clone, Debug, PartialEq)]
pub struct DebuginfodSettings {
    pub urls: Vec<Url>,
    pub cache: PathBuf,
    pub max_file_size: u64,
    pub max_cache_size: u64,
    /// A command waits for its downloads.
    pub waits: bool,
}

impl DebuginfodSettings {
    fn path_of(&self, build_id: &[u8]) -> PathBuf {
        let name = format!("{}.{EXTENSION}", hex::encode(build_id));
        self.cache.join(name)
    }
}

/// Why a debug file is not in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absence {
    Coming,
    /// No server has it.
    Unknown,
    Failed,
}

#[derive(Clone, Copy)]
struct Attempt {
    absence: Absence,
    began: Instant,
}

impl Attempt {
    fn still_holds(&self) -> bool {
        self.absence == Absence::Coming || self.began.elapsed() < RETRY_AFTER
    }
}

#[derive(Default)]
struct Attempts {
    by_build_id: Mutex<Map<Vec<u8>, Attempt>>,
    ended: Condvar,
}

/// Its thread ends when it is dropped.
pub struct Debuginfod {
    settings: DebuginfodSettings,
    attempts: Arc<Attempts>,
    queue: mpsc::SyncSender<Vec<u8>>,
}

impl Debuginfod {
    pub fn start(settings: &DebuginfodSettings) -> Result<Self> {
        let (queue, wanted) = mpsc::sync_channel::<Vec<u8>>(QUEUE_LENGTH);
        let attempts = Arc::new(Attempts::default());
        let downloader = Downloader::new(settings.clone())?;
        let shared = Arc::downgrade(&attempts);
        let download_all = move || {
            for build_id in wanted {
                // What is still queued once a reload has changed the servers is not asked for.
                let Some(attempts) = shared.upgrade() else {
                    return;
                };
                let absence = downloader.fetch(&build_id);
                if let Some(attempt) = attempts.by_build_id.lock().get_mut(&build_id) {
                    attempt.absence = absence;
                }
                attempts.ended.notify_all();
            }
        };
        std::thread::Builder::new()
            .name("debuginfod".into())
            .spawn(download_all)?;
        Ok(Self {
            settings: settings.clone(),
            attempts,
            queue,
        })
    }

    /// The path of a debug file in the cache. One that is not there is asked for, unless it lately was.
    pub fn find(&self, build_id: &[u8]) -> Result<PathBuf, Absence> {
        let path = self.settings.path_of(build_id);
        if path.exists() {
            return Ok(path);
        }
        let absence = self.ask(build_id);
        if self.settings.waits && path.exists() {
            return Ok(path);
        }
        Err(absence)
    }

    fn ask(&self, build_id: &[u8]) -> Absence {
        let mut attempts = self.attempts.by_build_id.lock();
        if attempts.len() >= MAX_ATTEMPTS_KEPT {
            attempts.retain(|_, attempt| attempt.still_holds());
        }
        if !attempts.get(build_id).is_some_and(Attempt::still_holds) {
            if attempts.len() >= MAX_ATTEMPTS_KEPT || self.queue.try_send(build_id.into()).is_err()
            {
                return Absence::Coming;
            }
            let attempt = Attempt {
                absence: Absence::Coming,
                began: Instant::now(),
            };
            attempts.insert(build_id.into(), attempt);
        }
        loop {
            let absence = attempts.get(build_id).map(|attempt| attempt.absence);
            if absence != Some(Absence::Coming) || !self.settings.waits {
                return absence.unwrap_or(Absence::Unknown);
            }
            self.attempts.ended.wait(&mut attempts);
        }
    }
}

struct Downloader {
    settings: DebuginfodSettings,
    client: reqwest::Client,
    runtime: tokio::runtime::Runtime,
}

fn build_id_of(file: &std::fs::File) -> Option<Vec<u8>> {
    let image = Image::of_file(file.try_clone().ok()?, PathBuf::new(), None).ok()?;
    let memory = Pool::for_work(HEADER_MEMORY).reservation(Account::Shared);
    Elf::parse(&image, &memory)?.build_id
}

/// Removes the oldest debug files until the folder holds at most `size` bytes of them.
fn shrink_cache(folder: &Path, size: u64) -> Result<()> {
    let mut files = Vec::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let stem = path.file_stem().unwrap_or_default().as_encoded_bytes();
        if path.extension() == Some(EXTENSION.as_ref()) && hex::decode(stem).is_ok() {
            let metadata = path.symlink_metadata()?;
            files.push((metadata.modified()?, metadata.len(), path));
        }
    }
    files.sort_unstable();
    let mut total: u64 = files.iter().map(|(_, len, _)| len).sum();
    for (_, len, path) in files {
        if total > size {
            std::fs::remove_file(path)?;
            total -= len;
        }
    }
    Ok(())
}

impl Downloader {
    fn new(settings: DebuginfodSettings) -> Result<Self> {
        let mut client = reqwest::Client::builder()
            .user_agent(concat!("pmuscope/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::limited(MAX_REDIRECTS))
            .pool_max_idle_per_host(0)
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(LONGEST_SILENCE)
            .timeout(LONGEST_DOWNLOAD);
        if settings.urls.iter().all(|url| url.scheme() == "http") {
            // Plain HTTP must work where the system has no authorities to load.
            client = client.tls_certs_only([]);
        }
        Ok(Self {
            settings,
            client: client.build()?,
            runtime: tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?,
        })
    }

    /// Tries each server in turn. Returns what to say if the file is not in the cache from now on.
    fn fetch(&self, build_id: &[u8]) -> Absence {
        let mut absence = Absence::Unknown;
        for url in &self.settings.urls {
            match self.runtime.block_on(self.download(url, build_id)) {
                Ok(StatusCode::NOT_FOUND) => {}
                Ok(_) => return Absence::Unknown,
                Err(error) => {
                    let server = url.origin().ascii_serialization();
                    let cause = printable(&format!("{error:#}"));
                    tracing::warn!(
                        "debuginfod: {} from {server}: {cause}",
                        hex::encode(build_id)
                    );
                    absence = Absence::Failed;
                }
            }
        }
        absence
    }

    async fn download(&self, server: &Url, build_id: &[u8]) -> Result<StatusCode> {
        let mut url = server.clone();
        let base = server.path().trim_end_matches('/');
        url.set_path(&format!(
            "{base}/buildid/{}/debuginfo",
            hex::encode(build_id)
        ));
        // A URL may hold a password, so errors leave it out.
        let request = self.client.get(url).send().await;
        let mut response = request.map_err(reqwest::Error::without_url)?;
        let status = response.status();
        if status == StatusCode::NOT_FOUND {
            return Ok(status);
        }
        ensure!(status == StatusCode::OK, "the server answered {status}");

        let cache = &self.settings.cache;
        let mut file = std::fs::create_dir_all(cache)
            .and_then(|()| tempfile::NamedTempFile::new_in(cache))
            .with_context(|| format!("cannot write to {}", cache.display()))?;
        let most = self
            .settings
            .max_file_size
            .min(self.settings.max_cache_size);
        let announced = response.content_length().unwrap_or(0);
        let mut size = 0;
        while let Some(chunk) = response
            .chunk()
            .await
            .map_err(reqwest::Error::without_url)?
        {
            size += chunk.len() as u64;
            ensure!(
                size.max(announced) <= most,
                "the file is larger than the limit of {}",
                bytesize::ByteSize(most)
            );
            file.write_all(&chunk)?;
        }
        ensure!(
            build_id_of(file.as_file()).as_deref() == Some(build_id),
            "the file is not an ELF file with that build id"
        );
        shrink_cache(cache, self.settings.max_cache_size - size)?;
        file.persist(self.settings.path_of(build_id))?;
        Ok(status)
    }
}
