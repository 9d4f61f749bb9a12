//! The `debuginfod` section: servers that hand out debug files by build id.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::list::ListItem;
use super::read::section_defaults;
use super::{Bytes, Endpoint, OneOrMany};

/// Off unless `urls` is set.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Debuginfod {
    /// The servers, in the order in which they are asked.
    pub urls: OneOrMany<Endpoint>,
    /// The folder for what was fetched. The default is `pmuscope` in the user's cache folder.
    pub cache: Option<PathBuf>,
    /// A larger debug file is not fetched.
    #[serde(deserialize_with = "default_of::max_file_size")]
    pub max_file_size: Bytes,
    /// Past this, the oldest files are removed from the cache.
    #[serde(deserialize_with = "default_of::max_cache_size")]
    pub max_cache_size: Bytes,
}

impl Default for Debuginfod {
    fn default() -> Self {
        Self {
            urls: OneOrMany::default(),
            cache: None,
            max_file_size: Bytes(512 * bytesize::MIB),
            max_cache_size: Bytes(2 * bytesize::GIB),
        }
    }
}

section_defaults!(mod default_of for Debuginfod {
    max_file_size: Bytes,
    max_cache_size: Bytes,
});

impl ListItem for Endpoint {}

impl Debuginfod {
    /// systemd names a service's folder in `CACHE_DIRECTORY`.
    pub fn cache(&self) -> PathBuf {
        let folder = |variable| {
            let value = std::env::var_os(variable).filter(|value| !value.is_empty());
            value.map(PathBuf::from)
        };
        let of_user = || folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")));
        let chosen = self.cache.clone().or_else(|| folder("CACHE_DIRECTORY"));
        chosen.unwrap_or_else(|| of_user().unwrap_or("/var/cache".into()).join("pmuscope"))
    }

    /// A command takes its servers from `DEBUGINFOD_URLS`, unless the config has some.
    #[must_use]
    pub fn for_command(&self) -> Self {
        let mut settings = self.clone();
        if settings.urls.is_empty() {
            let urls = std::env::var("DEBUGINFOD_URLS").unwrap_or_default();
            for url in urls.split_whitespace() {
                match url.parse() {
                    Ok(url) => settings.urls.0.push(url),
                    Err(cause) => {
                        tracing::warn!("a word of DEBUGINFOD_URLS is ignored: it {cause}")
                    }
                }
            }
        }
        settings
    }
}
