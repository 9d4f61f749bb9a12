//! What `top` shows, and what its keys do.

use std::time::Instant;

use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Row, Table, TableState, Wrap};

use super::agent::{Cgroup, Functions, Overview, Status};
use crate::export::units;
use crate::model::printable;

const PAGE: usize = 20;

/// A cgroup whose functions are shown, and the session that they come from.
#[derive(Clone, PartialEq)]
pub struct Opened {
    pub cgroup: String,
    pub session: String,
}

pub enum Update {
    Overview(Result<(Overview, Status), String>),
    Functions(Opened, Result<Functions, String>),
}

#[derive(PartialEq)]
pub enum Next {
    GoOn,
    Quit,
}

#[derive(Default)]
pub struct Screen {
    latest: Option<(Overview, Status)>,
    answered: Option<Instant>,
    error: Option<String>,
    /// By its path, so that the mark follows it when the order changes.
    marked: Option<String>,
    pub opened: Option<Opened>,
    /// `None` while they are on their way.
    functions: Option<Result<Functions, String>>,
    function_row: usize,
}

fn name_of(cgroup: &Cgroup) -> String {
    let label = |key: &str| cgroup.labels.get(key).map(String::as_str);
    let mut name = match label("pod") {
        _ if cgroup.path == "/" => "whole node".into(),
        Some(_) => Vec::from_iter(
            ["namespace", "pod", "container"]
                .into_iter()
                .filter_map(label),
        )
        .join("/"),
        None => cgroup.path.clone(),
    };
    if cgroup.ended {
        name += " (ended)";
    }
    printable(&name)
}

fn figure(value: Option<f64>) -> String {
    value.map_or(format!("{:>7}", "-"), |value| format!("{value:>7.2}"))
}

fn draw_table(frame: &mut Frame, area: Rect, table: Table, row: usize) {
    let table = table
        .row_highlight_style(Style::new().reversed())
        .highlight_symbol("> ");
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(row));
}

impl Screen {
    fn cgroups(&self) -> &[Cgroup] {
        self.latest
            .as_ref()
            .map_or(&[], |(overview, _)| &overview.cgroups)
    }

    fn sessions(&self) -> Vec<&str> {
        let sessions = self
            .latest
            .iter()
            .flat_map(|(overview, _)| &overview.sessions);
        let with_profiles = sessions.filter(|session| session.has_profile);
        with_profiles.map(|session| &*session.name).collect()
    }

    fn cgroup_row(&self) -> usize {
        let is_marked = |cgroup: &Cgroup| Some(&cgroup.path) == self.marked.as_ref();
        self.cgroups().iter().position(is_marked).unwrap_or(0)
    }

    pub fn update(&mut self, update: Update) {
        match update {
            Update::Overview(Ok(latest)) => {
                self.latest = Some(latest);
                self.answered = Some(Instant::now());
                self.error = None;
                // A cgroup may be opened before any run has ended.
                if let Some(opened) = self.opened.clone().filter(|one| one.session.is_empty()) {
                    self.open(opened.cgroup);
                }
            }
            Update::Overview(Err(error)) => self.error = Some(error),
            Update::Functions(opened, functions) if Some(&opened) == self.opened.as_ref() => {
                self.functions = Some(functions);
            }
            Update::Functions(..) => {}
        }
    }

    fn move_mark(&mut self, rows: isize) {
        let moved =
            |row: usize, count: usize| row.saturating_add_signed(rows).min(count.saturating_sub(1));
        match (&self.opened, &self.functions) {
            (Some(_), Some(Ok(all))) => {
                self.function_row = moved(self.function_row, all.functions.len())
            }
            (Some(_), _) => {}
            (None, _) => {
                let row = moved(self.cgroup_row(), self.cgroups().len());
                self.marked = self.cgroups().get(row).map(|cgroup| cgroup.path.clone());
            }
        }
    }

    /// Shows a cgroup's functions, from the session after the one that is shown.
    fn open(&mut self, cgroup: String) {
        let sessions = self.sessions();
        let is_shown = |name: &&str| self.opened.as_ref().is_some_and(|one| one.session == *name);
        let next = sessions
            .iter()
            .position(is_shown)
            .map_or(0, |index| index + 1);
        let session = sessions.get(next).or(sessions.first()).copied();
        self.opened = Some(Opened {
            cgroup,
            session: session.unwrap_or_default().into(),
        });
        self.functions = None;
        self.function_row = 0;
    }

    pub fn press(&mut self, key: KeyEvent) -> Next {
        match (key.code, self.opened.clone()) {
            (KeyCode::Char('c'), _) if key.modifiers == KeyModifiers::CONTROL => return Next::Quit,
            (KeyCode::Char('q'), _) => return Next::Quit,
            (KeyCode::Up | KeyCode::Char('k'), _) => self.move_mark(-1),
            (KeyCode::Down | KeyCode::Char('j'), _) => self.move_mark(1),
            (KeyCode::PageUp, _) => self.move_mark(-(PAGE as isize)),
            (KeyCode::PageDown, _) => self.move_mark(PAGE as isize),
            (KeyCode::Home, _) => self.move_mark(isize::MIN),
            (KeyCode::End, _) => self.move_mark(isize::MAX),
            (KeyCode::Enter | KeyCode::Right, None) => {
                if let Some(cgroup) = self.cgroups().get(self.cgroup_row()) {
                    self.open(cgroup.path.clone());
                }
            }
            (KeyCode::Tab, Some(opened)) => self.open(opened.cgroup),
            (KeyCode::Esc | KeyCode::Left | KeyCode::Backspace, _) => self.opened = None,
            _ => {}
        }
        Next::GoOn
    }

    /// What the reader should know before trusting the figures.
    fn warning(&self) -> Option<String> {
        if let Some(error) = &self.error {
            let age = self
                .answered
                .map_or(0, |answered| answered.elapsed().as_secs());
            return Some(format!("stale for {age} s: {error}"));
        }
        let (overview, status) = self.latest.as_ref()?;
        if overview.is_paused {
            return Some("collection is paused".into());
        }
        let mut sources = status.sources.iter();
        let broken = sources.find(|source| ["denied", "failed"].contains(&&*source.state))?;
        let problem = broken.problems.first()?;
        Some(format!(
            "{}: {} ({})",
            broken.name, problem.cause, problem.remedy
        ))
    }

    fn draw_cgroups(&self, frame: &mut Frame, area: Rect) {
        let rows = self.cgroups().iter().map(|cgroup| {
            let [cores, ipc, waiting] = [cgroup.cores, cgroup.ipc, cgroup.waiting].map(figure);
            Row::new([cores, ipc, waiting, name_of(cgroup)])
        });
        let widths = [7, 7, 7].map(Constraint::Length).into_iter();
        let table = Table::new(rows, widths.chain([Constraint::Fill(1)]))
            .header(Row::new(["  CORES", "    IPC", "WAITING", "CGROUP"]).bold());
        draw_table(frame, area, table, self.cgroup_row());
    }

    fn draw_functions(&self, frame: &mut Frame, area: Rect, opened: &Opened) {
        let message = match &self.functions {
            _ if opened.session.is_empty() => "no session has finished a run with functions".into(),
            None => "loading".into(),
            Some(Err(error)) => printable(error),
            Some(Ok(all)) if all.functions.is_empty() => {
                format!(
                    "no samples in the last {:.0} s that were sampled",
                    all.span.seconds
                )
            }
            Some(Ok(all)) => {
                let rows = all.functions.iter().map(|function| {
                    Row::new([
                        format!("{:>7}", units::percent(function.weight / all.total)),
                        format!("{:>12}", units::weight(function.weight, &all.unit)),
                        format!("{:>8}", function.samples),
                        printable(&function.module),
                        printable(&function.name),
                    ])
                });
                let widths = [7, 12, 8, 18].map(Constraint::Length).into_iter();
                let weight = format!("{:>12}", printable(&all.weight).to_uppercase());
                let table = Table::new(rows, widths.chain([Constraint::Fill(1)])).header(
                    Row::new(["   SELF", &weight, " SAMPLES", "MODULE", "FUNCTION"]).bold(),
                );
                return draw_table(frame, area, table, self.function_row);
            }
        };
        frame.render_widget(Paragraph::new(message).wrap(Wrap { trim: true }), area);
    }

    fn title(&self) -> String {
        let node = self
            .latest
            .as_ref()
            .and_then(|(_, status)| status.node.as_deref());
        let mut title = format!("pmuscope top: {}", node.unwrap_or("starting"));
        if let Some(opened) = &self.opened {
            title += &format!(", {}, session {}", opened.cgroup, opened.session);
            if let Some(Ok(functions)) = &self.functions {
                title += &format!(", last {:.0} s", functions.span.seconds);
            }
        }
        printable(&title)
    }

    pub fn draw(&self, frame: &mut Frame) {
        let warning = self.warning();
        let warning_lines = if warning.is_some() { 2 } else { 0 };
        let heights = [
            Constraint::Length(1),
            Constraint::Length(warning_lines),
            Constraint::Fill(1),
            Constraint::Length(1),
        ];
        let [title, warning_area, body, keys] = Layout::vertical(heights).areas(frame.area());
        frame.render_widget(Line::from(self.title()).bold(), title);
        let warning = Paragraph::new(printable(&warning.unwrap_or_default()));
        frame.render_widget(warning.wrap(Wrap { trim: true }), warning_area);
        let help = match &self.opened {
            Some(opened) => {
                self.draw_functions(frame, body, opened);
                "Esc: cgroups   Tab: next session   q: quit"
            }
            None => {
                self.draw_cgroups(frame, body);
                "Enter: functions   q: quit   WAITING: tasks that wait for a CPU"
            }
        };
        frame.render_widget(Line::from(help).dim(), keys);
    }
}
