package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/minio/minio-go/v7"

	"github.com/postern-project/postern/host/etcdfile"
)

const (
	onDemandKey = "Postern-On-Demand"
	// checkedKey marks an upload whose every page was checked.
	checkedKey = "Postern-Checked"
)

// bucket holds snapshots as the objects directly in one folder of an S3 bucket.
type bucket struct {
	client    *minio.Client
	transport *http.Transport
	keys      *keyChain // nil if the settings hold the keys
	name      string
	prefix    string // empty, or ends in a slash
	timeout   time.Duration
}

func (b *bucket) location(name string) string { return "s3://" + b.name + "/" + b.prefix + name }

// do bounds one operation, and names the object in its error.
func (b *bucket) do(ctx context.Context, verb, name string, operation func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, b.timeout)
	defer cancel()
	defer b.transport.CloseIdleConnections()
	err := operation(ctx)
	if minio.ToErrorResponse(err).StatusCode == http.StatusForbidden && b.keys != nil && b.keys.missing() != nil {
		err = fmt.Errorf("%w (%w)", err, b.keys.missing())
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("not done within %s (etcd-s3-timeout)", b.timeout)
	}
	if err != nil {
		return fmt.Errorf("%s %s: %w", verb, b.location(name), err)
	}
	return nil
}

func (b *bucket) list(ctx context.Context) (files []File, err error) {
	err = b.do(ctx, "list", "", func(ctx context.Context) error {
		for object := range b.client.ListObjectsIter(ctx, b.name, minio.ListObjectsOptions{Prefix: b.prefix}) {
			if object.Err != nil {
				return object.Err
			}
			name := strings.TrimPrefix(object.Key, b.prefix)
			if _, created, ok := parseName(name); ok {
				files = append(files, File{Name: name, Location: b.location(name), Size: object.Size, Created: created})
			}
		}
		return ctx.Err()
	})
	return files, err
}

func (b *bucket) remove(ctx context.Context, name string) error {
	return b.do(ctx, "delete", name, func(ctx context.Context) error {
		return b.client.RemoveObject(ctx, b.name, b.prefix+name, minio.RemoveObjectOptions{})
	})
}

func (b *bucket) onDemand(ctx context.Context, name string) (bool, error) {
	return b.marked(ctx, name, onDemandKey)
}

func (b *bucket) whole(ctx context.Context, name string) (bool, error) {
	checked, err := b.marked(ctx, name, checkedKey)
	if err == nil && !checked {
		err = errUnchecked
	}
	return checked, err
}

func (b *bucket) marked(ctx context.Context, name, key string) (marked bool, err error) {
	err = b.do(ctx, "read", name, func(ctx context.Context) error {
		object, err := b.client.StatObject(ctx, b.name, b.prefix+name, minio.StatObjectOptions{})
		marked = object.Metadata.Get("X-Amz-Meta-"+key) != ""
		return err
	})
	return marked, err
}

// upload copies the local snapshot at path. The service checks each part against its MD5.
func (b *bucket) upload(ctx context.Context, path string, file File, onDemand bool, report etcdfile.Reporter) (File, error) {
	options := minio.PutObjectOptions{
		ContentType: "application/octet-stream", SendContentMd5: true, UserMetadata: map[string]string{checkedKey: "true"},
		Progress: &meterReader{meter: etcdfile.NewMeter(ctx, "uploading", file.Size, report)},
	}
	if onDemand {
		options.UserMetadata[onDemandKey] = "true"
	}
	file.Location = b.location(file.Name)
	return file, b.do(ctx, "upload", file.Name, func(ctx context.Context) error {
		_, err := b.client.FPutObject(ctx, b.name, b.prefix+file.Name, path, options)
		return err
	})
}

// meterReader is a Meter in the shape that minio wants: it "reads" what has been sent.
type meterReader struct {
	mu    sync.Mutex
	meter *etcdfile.Meter
}

func (r *meterReader) Read(sent []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.meter.Write(sent)
}

func (b *bucket) download(ctx context.Context, name string, scratch directory, report etcdfile.Reporter) (string, error) {
	path := scratch.path("downloaded")
	return path, b.do(ctx, "download", name, func(ctx context.Context) error {
		body, object, _, err := minio.Core{Client: b.client}.GetObject(ctx, b.name, b.prefix+name, minio.GetObjectOptions{})
		if err != nil {
			return err
		}
		defer body.Close()
		if err := etcdfile.NeedSpace(string(scratch), max(object.Size, 0)); err != nil {
			return err
		}
		out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		_, err = io.Copy(io.MultiWriter(out, etcdfile.NewMeter(ctx, "downloading", object.Size, report)), io.LimitReader(body, object.Size))
		return errors.Join(err, out.Close())
	})
}
