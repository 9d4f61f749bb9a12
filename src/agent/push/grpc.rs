//! One unary gRPC call, with messages that are encoded already.

use anyhow::{Result, ensure};
use bytes::{Buf, BufMut, Bytes};
use hyper::Uri;
use hyper::http::uri::PathAndQuery;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use reqwest::header::HeaderMap;
use tonic::Status;
use tonic::client::Grpc;
use tonic::codec::{Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Endpoint};

use super::transport::MAX_RESPONSE;
use crate::agent::credentials::{Credentials, USER_AGENT};
use crate::config::{Compression, Destination};

struct AsBytes;

impl Codec for AsBytes {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for AsBytes {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, out: &mut EncodeBuf) -> Result<(), Status> {
        out.put(message);
        Ok(())
    }
}

impl Decoder for AsBytes {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}

/// It goes through the proxy that the variables name, by the same rules as requests over HTTP.
fn channel(endpoint: &Endpoint) -> Result<Channel> {
    let Some(proxy) = Matcher::from_env().intercept(endpoint.uri()) else {
        return Ok(endpoint.connect_lazy());
    };
    ensure!(
        proxy.uri().scheme_str() == Some("http"),
        "gRPC can use only a proxy whose URL starts with http://; use http/protobuf, or set NO_PROXY"
    );
    let mut tunnel = Tunnel::new(proxy.uri().clone(), HttpConnector::new());
    if let Some(authorization) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(authorization.clone());
    }
    Ok(endpoint.connect_with_connector_lazy(tunnel))
}

pub struct GrpcClient {
    grpc: Grpc<Channel>,
    method: PathAndQuery,
}

impl GrpcClient {
    pub fn new(destination: &Destination, credentials: &Credentials) -> Result<Self> {
        let url = &destination.url;
        // Asked for a tunnel to a host without a port, a proxy would take 443.
        let port = url.port_or_known_default().unwrap_or_default();
        let host = url.host_str().unwrap_or_default();
        let origin: Uri = format!("{}://{host}:{port}", url.scheme()).parse()?;
        let mut endpoint = Endpoint::from(origin)
            .user_agent(USER_AGENT)?
            .connect_timeout(destination.timeout);
        if url.scheme() == "https" {
            endpoint = endpoint.tls_config(credentials.grpc_tls())?;
        }
        let mut grpc = Grpc::new(channel(&endpoint)?).max_decoding_message_size(MAX_RESPONSE);
        if destination.compression == Compression::Gzip {
            grpc = grpc
                .send_compressed(CompressionEncoding::Gzip)
                .accept_compressed(CompressionEncoding::Gzip);
        }
        let method = url.path().parse()?;
        Ok(Self { grpc, method })
    }

    pub async fn call(&self, headers: HeaderMap, message: Bytes) -> Result<Bytes, Status> {
        let mut request = tonic::Request::new(message);
        *request.metadata_mut() = MetadataMap::from_headers(headers);
        let mut grpc = self.grpc.clone();
        let ready = grpc.ready().await;
        ready.map_err(|error| Status::from_error(error.into()))?;
        let response = grpc.unary(request, self.method.clone(), AsBytes).await?;
        Ok(response.into_inner())
    }
}
