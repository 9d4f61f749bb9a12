//! Where `top` gets its figures: an agent's routes, over HTTP or in this process.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::body::{Body, to_bytes};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Url;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::cli::client;

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
pub struct Overview {
    pub is_paused: bool,
    pub cgroups: Vec<Cgroup>,
    pub sessions: Vec<Session>,
}

#[derive(Deserialize)]
pub struct Cgroup {
    pub path: String,
    pub labels: BTreeMap<String, String>,
    pub ended: bool,
    pub cores: Option<f64>,
    pub ipc: Option<f64>,
    pub waiting: Option<f64>,
}

#[derive(Deserialize)]
pub struct Session {
    pub name: String,
    pub has_profile: bool,
}

#[derive(Deserialize)]
pub struct Status {
    pub node: Option<String>,
    pub sources: Vec<Source>,
}

#[derive(Deserialize)]
pub struct Source {
    pub name: String,
    pub state: String,
    pub problems: Vec<Problem>,
}

#[derive(Deserialize)]
pub struct Problem {
    pub cause: String,
    pub remedy: String,
}

#[derive(Deserialize)]
pub struct Functions {
    pub total: f64,
    pub weight: String,
    pub unit: String,
    pub span: Span,
    pub functions: Vec<Function>,
}

#[derive(Deserialize)]
pub struct Span {
    pub seconds: f64,
}

#[derive(Deserialize)]
pub struct Function {
    pub name: String,
    pub module: String,
    pub weight: f64,
    pub samples: u64,
}

pub enum Routes {
    /// It ends in a slash.
    Remote(Url),
    Local(Router),
}

impl Routes {
    async fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        let body = match self {
            Self::Remote(base) => client::get(base.join(route)?, TIMEOUT).await?,
            Self::Local(router) => {
                let request = axum::http::Request::get(format!("/{route}")).body(Body::empty())?;
                let response = TowerToHyperService::new(router.clone())
                    .call(request)
                    .await?;
                let status = response.status();
                let body = to_bytes(response.into_body(), usize::MAX).await?;
                client::accepted(status, body.into())?
            }
        };
        Ok(serde_json::from_slice(&body)?)
    }

    pub async fn overview(&self) -> Result<(Overview, Status)> {
        Ok((
            self.get("overview.json").await?,
            self.get("status.json").await?,
        ))
    }

    pub async fn functions(&self, session: &str, cgroup: &str) -> Result<Functions> {
        let [session, cgroup] =
            [session, cgroup].map(|text| utf8_percent_encode(text, NON_ALPHANUMERIC));
        self.get(&format!("profiles/{session}?format=json&cgroup={cgroup}"))
            .await
    }
}
