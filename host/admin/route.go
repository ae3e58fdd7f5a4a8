package admin

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
)

const maxRequestSize = 1 << 20

// line is a failure's body, and each line of a stream. A stream ends with
// Error or End, so that a client can tell a cut one from a whole one.
type line[T any] struct {
	Item  *T     `json:"item,omitempty"`
	Error string `json:"error,omitempty"`
	End   bool   `json:"end,omitempty"`
}

// JSON returns a route that Call reaches. The handler's error arrives at the caller as text.
func JSON[In, Out any](pattern string, handle func(context.Context, In) (Out, error)) Route {
	return LargeJSON(pattern, maxRequestSize, handle)
}

// LargeJSON is JSON for requests of up to limit bytes.
func LargeJSON[In, Out any](pattern string, limit int64, handle func(context.Context, In) (Out, error)) Route {
	return Route{Pattern: pattern, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		in, ok := readRequest[In](w, r, limit)
		if !ok {
			return
		}
		out, err := handle(r.Context(), in)
		var body []byte
		if err == nil {
			body, err = json.Marshal(out)
		}
		if err != nil {
			writeError(w, http.StatusUnprocessableEntity, err)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(append(body, '\n'))
	})}
}

// Stream returns a route that Watch reaches. The handler calls send, from one
// goroutine, for each item; its context ends when the client or the server goes.
func Stream[In, Item any](pattern string, handle func(ctx context.Context, in In, send func(Item) error) error) Route {
	return Route{Pattern: pattern, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		in, ok := readRequest[In](w, r, maxRequestSize)
		if !ok {
			return
		}
		w.Header().Set("Content-Type", "application/jsonl")
		encoder, control := json.NewEncoder(w), http.NewResponseController(w)
		err := handle(r.Context(), in, func(item Item) error {
			if err := encoder.Encode(line[Item]{Item: &item}); err != nil {
				return err
			}
			return control.Flush()
		})
		switch {
		case r.Context().Err() != nil:
			_ = encoder.Encode(line[Item]{Error: "the server is stopping"})
		case err != nil:
			_ = encoder.Encode(line[Item]{Error: err.Error()})
		default:
			_ = encoder.Encode(line[Item]{End: true})
		}
	})}
}

func readRequest[In any](w http.ResponseWriter, r *http.Request, limit int64) (in In, ok bool) {
	// Only once the body is read to its end does net/http notice a client that leaves.
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
	if err == nil && len(body) > 0 {
		err = json.Unmarshal(body, &in)
	}
	if err != nil {
		writeError(w, http.StatusBadRequest, fmt.Errorf("the server cannot read the request: %w", err))
	}
	return in, err == nil
}

func writeError(w http.ResponseWriter, status int, err error) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(line[struct{}]{Error: err.Error()})
}
