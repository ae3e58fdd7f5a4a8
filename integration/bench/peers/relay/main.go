// Command relay is the least that an encrypted tunnel does: it copies each
// stream through a TLS connection of its own, to one fixed target.
//
//	relay near CERTDIR ADDRESS SOCKET
//	relay far CERTDIR ADDRESS TARGET
package main

import (
	"bufio"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"os"

	"github.com/postern-project/postern/integration/bench/peers/internal/mutual"
)

func main() {
	if len(os.Args) != 5 || os.Args[1] != "near" && os.Args[1] != "far" {
		log.Fatal("usage: relay near CERTDIR ADDRESS SOCKET | far CERTDIR ADDRESS TARGET")
	}
	config, address := mutual.TLS(os.Args[2]), os.Args[3]
	config.DynamicRecordSizingDisabled = true
	if os.Args[1] == "far" {
		listener, err := tls.Listen("tcp", address, config)
		if err != nil {
			log.Fatal(err)
		}
		serve(listener, func(net.Conn) (net.Conn, error) { return net.Dial("tcp", os.Args[4]) })
	}
	listener, err := net.Listen("unix", os.Args[4])
	if err != nil {
		log.Fatal(err)
	}
	serve(listener, func(client net.Conn) (net.Conn, error) {
		if _, err := http.ReadRequest(bufio.NewReader(client)); err != nil {
			return nil, err
		}
		if _, err := io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n"); err != nil {
			return nil, err
		}
		return tls.Dial("tcp", address, config)
	})
}

func serve(listener net.Listener, dial func(net.Conn) (net.Conn, error)) {
	for {
		near, err := listener.Accept()
		if err != nil {
			log.Fatal(err)
		}
		go func() {
			defer near.Close()
			far, err := dial(near)
			if err != nil {
				log.Print(err)
				return
			}
			go pass(near, far)
			pass(far, near)
		}()
	}
}

// pass hides ReadFrom and WriteTo, which would use a buffer of 32 KiB in place of this one.
func pass(to, from net.Conn) {
	defer to.Close()
	_, _ = io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, 256<<10))
}
