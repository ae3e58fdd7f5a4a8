// Command remotedialer is the benchmark's stand-in for k3s's tunnel: the stock
// library over mutual TLS, behind an HTTP CONNECT socket. It has no routing to
// pay for, and sends everything to its one agent.
//
//	remotedialer server CERTDIR ADDRESS SOCKET
//	remotedialer agent CERTDIR ADDRESS
package main

import (
	"context"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/gorilla/websocket"
	"github.com/rancher/remotedialer"

	"github.com/postern-project/postern/integration/bench/peers/internal/mutual"
)

const agentName = "agent"

func main() {
	switch args := os.Args[1:]; {
	case len(args) == 4 && args[0] == "server":
		log.Fatal(serve(mutual.TLS(args[1]), args[2], args[3]))
	case len(args) == 3 && args[0] == "agent":
		dialer := &websocket.Dialer{TLSClientConfig: mutual.TLS(args[1])}
		allow := func(string, string) bool { return true }
		for ; ; time.Sleep(200 * time.Millisecond) {
			log.Print(remotedialer.ConnectToProxy(context.Background(), "wss://"+args[2], nil, allow, dialer, nil))
		}
	}
	log.Fatal("usage: remotedialer server CERTDIR ADDRESS SOCKET | agent CERTDIR ADDRESS")
}

func serve(config *tls.Config, address, socket string) error {
	tunnels := remotedialer.New(func(*http.Request) (string, bool, error) { return agentName, true, nil }, remotedialer.DefaultErrorWriter)
	agents, err := tls.Listen("tcp", address, config)
	if err != nil {
		return err
	}
	clients, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}
	go func() { log.Fatal(http.Serve(agents, tunnels)) }()
	return http.Serve(clients, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		far, err := tunnels.Dialer(agentName)(r.Context(), "tcp", r.URL.Host)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer far.Close()
		near, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer near.Close()
		if _, err := io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n"); err != nil {
			return
		}
		ended := make(chan struct{}, 2)
		for _, pair := range [][2]net.Conn{{near, far}, {far, near}} {
			go func() {
				_, _ = io.Copy(pair[0], pair[1])
				ended <- struct{}{}
			}()
		}
		<-ended
	}))
}
