//! `check`: reads the settings as the agent does when it starts, and starts nothing.

use std::io::Write;
use std::path::PathBuf;

use super::Outcome;
use super::run::load_settings;
use crate::agent::Files;

#[derive(clap::Args)]
pub struct Check {
    /// The YAML config file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Validate this web config file too
    #[arg(long = "web.config.file", value_name = "FILE")]
    web_config: Option<PathBuf>,
}

impl Check {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        let files = Files {
            config: Some(self.config.clone()),
            web_config: self.web_config,
        };
        // A gRPC client is made inside a runtime. This one never runs, so nothing connects.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let _context = runtime.enter();
        let settings = load_settings(&files)?;
        writeln!(
            out,
            "{}: ok (groups: {}, sessions: {})",
            self.config.display(),
            settings.main.config.groups().count(),
            settings.main.config.sessions().count()
        )?;
        Ok(())
    }
}
