//! A tonic server and client for gRPC's health service.
//!
//! Usage: `grpc serve ADDRESS:PORT` or `grpc check http://HOST:PORT`

use std::env;
use std::error::Error;

use futures_util::stream;
use tonic::Request;
use tonic::service::InterceptorLayer;
use tonic::transport::{Endpoint, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use usnet_sockets::hyper::Connector;
use usnet_sockets::tokio::TcpListener;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [command, address] if command == "serve" => serve(address).await,
        [command, url] if command == "check" => check(url).await,
        _ => Err("usage: grpc serve ADDRESS:PORT | grpc check http://HOST:PORT".into()),
    }
}

async fn serve(address: &str) -> Result<(), Box<dyn Error>> {
    let listener = TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    let incoming = stream::poll_fn(|cx| {
        listener
            .poll_accept(cx)
            .map_ok(|(stream, _)| stream)
            .map(Some)
    });
    let log = |request: Request<()>| {
        request
            .remote_addr()
            .inspect(|peer| println!("asked by {}", peer.ip().to_canonical()));
        Ok(request)
    };
    let (_reporter, health) = tonic_health::server::health_reporter();
    let mut server = Server::builder().layer(InterceptorLayer::new(log));
    Ok(server
        .add_service(health)
        .serve_with_incoming(incoming)
        .await?)
}

async fn check(url: &str) -> Result<(), Box<dyn Error>> {
    let channel = Endpoint::try_from(url.to_owned())?
        .connect_with_connector(Connector::new())
        .await?;
    let answer = HealthClient::new(channel)
        .check(HealthCheckRequest::default())
        .await?;
    println!("{}", answer.get_ref().status().as_str_name());
    Ok(())
}
