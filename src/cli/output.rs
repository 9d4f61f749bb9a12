//! Where a command's result goes: a file, or standard output.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::{Failure, Outcome};

#[derive(clap::Args)]
pub struct Output {
    /// Write to this file, and not to standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Output {
    pub fn file(&self) -> Option<&Path> {
        self.output
            .as_deref()
            .filter(|path| *path != Path::new("-"))
    }

    /// Fails before any work is done if the result could not be written. It changes no file.
    pub fn check(&self, is_for_terminal: bool) -> Outcome {
        let Some(path) = self.file() else {
            if !is_for_terminal && io::stdout().is_terminal() {
                let cause = "this format is not for a terminal; give a file with --output";
                return Err(Failure::Input(cause.into()));
            }
            return Ok(());
        };
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        let tried = match path.metadata() {
            Ok(found) if found.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
            Ok(_) => rustix::fs::access(path, rustix::fs::Access::WRITE_OK).map_err(Into::into),
            Err(_) => tempfile::tempfile_in(folder.unwrap_or(Path::new("."))).map(drop),
        };
        tried.map_err(|error: io::Error| {
            let cause = match error.kind() {
                io::ErrorKind::NotFound => "its folder does not exist".into(),
                other => other.to_string(),
            };
            Failure::Input(format!("--output {}: {cause}", path.display()))
        })
    }

    pub fn write(
        &self,
        write: impl FnOnce(&mut BufWriter<Box<dyn Write>>) -> io::Result<()>,
    ) -> Outcome {
        let out: Box<dyn Write> = match self.file() {
            Some(path) => Box::new(File::create(path).with_context(|| path.display().to_string())?),
            None => Box::new(io::stdout()),
        };
        let mut out = BufWriter::new(out);
        write(&mut out)?;
        Ok(out.flush()?)
    }
}
