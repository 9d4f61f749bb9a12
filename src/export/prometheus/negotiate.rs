//! The choice of a format and a compression by the headers of a scrape.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Classic,
    OpenMetrics,
    Protobuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ContentCoding {
    Identity,
    Gzip,
}

/// The form in which a scraper gets a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Encoding {
    pub format: Format,
    pub coding: ContentCoding,
}

impl Encoding {
    /// Chooses by a request's `Accept` and `Accept-Encoding` headers.
    pub fn negotiate(accept: &str, accept_encoding: &str) -> Self {
        let recognize = |name: &str, _: &str| match name {
            "identity" => Some(ContentCoding::Identity),
            "gzip" => Some(ContentCoding::Gzip),
            _ => None,
        };
        Self {
            format: Format::negotiate(accept),
            coding: preferred(accept_encoding, recognize).unwrap_or(ContentCoding::Identity),
        }
    }
}

/// The offer with the highest quality in an `Accept` or `Accept-Encoding` header, among those that are recognized
/// by their name and parameters. Of equals, the first wins.
fn preferred<T>(header: &str, recognize: impl Fn(&str, &str) -> Option<T>) -> Option<T> {
    let mut best = None;
    let mut best_quality = 0.0;
    for offer in header.to_ascii_lowercase().split(',') {
        let (name, parameters) = offer.split_once(';').unwrap_or((offer, ""));
        let quality: f32 = parameters
            .split(';')
            .find_map(|parameter| parameter.trim().strip_prefix("q=")?.parse().ok())
            .unwrap_or(1.0);
        if quality > best_quality
            && let Some(choice) = recognize(name.trim(), parameters)
        {
            best = Some(choice);
            best_quality = quality;
        }
    }
    best
}

impl Format {
    pub fn negotiate(accept: &str) -> Self {
        let recognize = |name: &str, parameters: &str| match name {
            "application/vnd.google.protobuf"
                if parameters.contains("metricfamily") && parameters.contains("delimited") =>
            {
                Some(Self::Protobuf)
            }
            "application/openmetrics-text" => Some(Self::OpenMetrics),
            "text/plain" | "*/*" => Some(Self::Classic),
            _ => None,
        };
        preferred(accept, recognize).unwrap_or(Self::Classic)
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Classic => "text/plain; version=0.0.4; charset=utf-8",
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
            Self::Protobuf => {
                "application/vnd.google.protobuf; proto=io.prometheus.client.MetricFamily; encoding=delimited"
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_gets_the_format_that_it_prefers() {
        let protobuf = "application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited";
        for (accept, format) in [
            ("", Format::Classic),
            ("text/html,*/*;q=0.8", Format::Classic),
            (
                "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.3",
                Format::OpenMetrics,
            ),
            (
                "application/openmetrics-text; q=0.2, text/plain",
                Format::Classic,
            ),
            ("application/openmetrics-text;q=0", Format::Classic),
            (
                &format!("text/plain;q=0.3,{protobuf};q=0.6"),
                Format::Protobuf,
            ),
            (&protobuf.replace("delimited", "text"), Format::Classic),
        ] {
            assert_eq!(Format::negotiate(accept), format, "{accept}");
        }
    }
}
