// Command workload is what the lab's pods run: a web server that answers with
// its name and, over TLS, an admission webhook and an aggregated API.
package main

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"
)

func main() {
	listen := flag.String("listen", ":8080", "address of the web server")
	tlsDir := flag.String("tls-dir", "", "directory with tls.crt, tls.key and front-proxy.crt; turns on -tls-listen")
	tlsListen := flag.String("tls-listen", ":8443", "address of the webhook and the API")
	askPath := flag.String("ask-api", "", "print this path of the cluster's API, asked with the pod's own credentials, and exit")
	flag.Parse()
	if *askPath != "" {
		if err := askAPI(*askPath); err != nil {
			log.Fatal(err)
		}
		return
	}
	hostname, _ := os.Hostname()
	name := cmp.Or(os.Getenv("POD_NAME"), hostname)

	failed := make(chan error)
	go func() { failed <- newServer(*listen, webHandler(name)).ListenAndServe() }()
	if *tlsDir != "" {
		go func() { failed <- serveExtensions(*tlsListen, *tlsDir, name) }()
	}
	log.Printf("%s is up", name)
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM, os.Interrupt)
	select {
	case err := <-failed:
		log.Fatal(err)
	case <-stop:
	}
}

func newServer(address string, handler http.Handler) *http.Server {
	server := &http.Server{Addr: address, Handler: handler, ReadHeaderTimeout: time.Minute}
	// A kept connection would let a request succeed without being routed.
	server.SetKeepAlivesEnabled(false)
	return server
}

func webHandler(name string) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, name) })
	mux.HandleFunc("/client", func(w http.ResponseWriter, r *http.Request) {
		host, _, _ := net.SplitHostPort(r.RemoteAddr)
		_, _ = fmt.Fprintln(w, host)
	})
	mux.HandleFunc("/log/{text}", func(_ http.ResponseWriter, r *http.Request) { log.Printf("asked to log %q", r.PathValue("text")) })
	mux.HandleFunc("/megabyte", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, 1<<20)) })
	return mux
}

func serveExtensions(address, dir, name string) error {
	clients, err := readPool(filepath.Join(dir, "front-proxy.crt"))
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /admit", admit(name))
	mux.Handle("/apis/", aggregatedAPI(name))
	server := newServer(address, mux)
	server.TLSConfig = &tls.Config{MinVersion: tls.VersionTLS12, ClientAuth: tls.VerifyClientCertIfGiven, ClientCAs: clients}
	return server.ListenAndServeTLS(filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key"))
}

func readPool(file string) (*x509.CertPool, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("%s holds no certificate", file)
	}
	return pool, nil
}
