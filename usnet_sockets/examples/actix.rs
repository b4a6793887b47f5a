//! An actix-web application, served over HTTP/1 on one thread.
//!
//! `HttpServer` takes only the kernel's listeners. So this accepts the connections itself, and hands
//! them to actix-http, as `HttpServer` does.
//!
//! Usage: `actix ADDRESS:PORT`

use std::{env, io};

use actix_http::HttpService;
use actix_service::{IntoServiceFactory, Service, ServiceFactory, map_config};
use actix_web::dev::AppConfig;
use actix_web::{App, HttpRequest, rt, web};
use usnet_sockets::tokio::TcpListener;

async fn greet(request: HttpRequest) -> Option<String> {
    let peer = request.peer_addr()?.ip().to_canonical();
    Some(format!("Hello, {peer}, from actix-web.\n"))
}

async fn serve(address: String) -> io::Result<()> {
    let app = App::new()
        .route("/", web::get().to(greet))
        .route("/echo", web::post().to(async |body: web::Bytes| body));

    // Instead of `HttpServer::new(|| app).bind(address)?.run()`.
    let listener = TcpListener::bind(address).await?;
    let config = AppConfig::new(listener.local_addr()?);
    let app = map_config(app.into_factory(), move |()| config.clone());
    let http = HttpService::build().h1(app).new_service(()).await;
    let http = http.map_err(|_| io::Error::other("the application did not start"))?;
    println!("listening");
    loop {
        let (stream, peer) = listener.accept().await?;
        rt::spawn(http.call((stream, Some(peer))));
    }
}

fn main() -> io::Result<()> {
    let address = env::args().nth(1).unwrap_or("[::]:8080".into());
    rt::System::new().block_on(serve(address))
}
