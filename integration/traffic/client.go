package traffic

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"
)

// connectionTimeout bounds each connection from its start, unless the caller sets another deadline.
const connectionTimeout = 3 * time.Minute

// Route is a target as reached through a proxy's Unix socket.
type Route struct{ Socket, Target string }

// Refusal is a proxy's answer other than 200.
type Refusal struct {
	Code   int
	Status string
}

func (r *Refusal) Error() string { return r.Status }

// Ask sends the CONNECT, and does not wait for the answer.
func (r Route) Ask() (*net.UnixConn, error) {
	c, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: r.Socket, Net: "unix"})
	if err != nil {
		return nil, err
	}
	_ = c.SetDeadline(time.Now().Add(connectionTimeout))
	if _, err := fmt.Fprintf(c, "CONNECT %s HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n", r.Target); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

// Answer reads the answer to Ask. It returns a *Refusal for any but 200.
func Answer(c net.Conn) error {
	// The body is the connection itself.
	response, err := http.ReadResponse(bufio.NewReaderSize(c, 512), nil)
	if err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK {
		return &Refusal{response.StatusCode, response.Status}
	}
	return nil
}

// Open connects, and starts op. After Echo it also waits for the first byte.
func (r Route) Open(op Op) (*net.UnixConn, error) {
	c, err := r.Ask()
	if err != nil {
		return nil, err
	}
	if err = Answer(c); err == nil && op == Echo {
		err = Ping(c, []byte{byte(op)})
	} else if err == nil {
		_, err = c.Write([]byte{byte(op)})
	}
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

// Try opens a connection, waits for its first byte, and closes it.
func (r Route) Try() error {
	c, err := r.Open(Echo)
	if err != nil {
		return err
	}
	return c.Close()
}

// Ping sends a short message on an Echo connection, and checks what comes back.
func Ping(c io.ReadWriter, message []byte) error {
	if _, err := c.Write(message); err != nil {
		return err
	}
	got := make([]byte, len(message))
	if _, err := io.ReadFull(c, got); err != nil {
		return err
	}
	if !bytes.Equal(got, message) {
		return fmt.Errorf("sent %q and got back %q", message, got)
	}
	return nil
}

// Get fetches the page at / from a web server, without the white space around it.
func (r Route) Get() (string, error) {
	conn, err := r.Ask()
	if err != nil {
		return "", err
	}
	defer conn.Close()
	if err := Answer(conn); err != nil {
		return "", err
	}
	if _, err := io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n"); err != nil {
		return "", err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	return strings.TrimSpace(string(page)), err
}
