// Command target is the far end of the benchmark's connections.
package main

import (
	"log"
	"net"
	"os"

	"github.com/postern-project/postern/integration/traffic"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: target ADDRESS")
	}
	listener, err := net.Listen("tcp", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	traffic.Serve(listener)
}
