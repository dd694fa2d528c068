import java.io.FileInputStream;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import java.util.Arrays;
import java.util.Random;
import java.util.stream.IntStream;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;

/** Has several uploads echoed at once, on the JDK's own client with its default settings. */
public class Echo {
    public static void main(String[] arguments) throws Exception {
        KeyStore roots = KeyStore.getInstance(KeyStore.getDefaultType());
        roots.load(null, null);
        roots.setCertificateEntry(
                "site", CertificateFactory.getInstance("X.509").generateCertificate(new FileInputStream("site.pem")));
        TrustManagerFactory trust = TrustManagerFactory.getInstance("PKIX");
        trust.init(roots);
        SSLContext context = SSLContext.getInstance("TLS");
        context.init(null, trust.getTrustManagers(), null);
        HttpClient client = HttpClient.newBuilder().sslContext(context).build();
        byte[] upload = new byte[700_001];
        new Random(1).nextBytes(upload);
        HttpRequest request =
                HttpRequest.newBuilder(URI.create(arguments[0])).POST(HttpRequest.BodyPublishers.ofByteArray(upload)).build();
        client.send(request, HttpResponse.BodyHandlers.discarding());
        var calls = IntStream.range(0, 12).mapToObj(n -> client.sendAsync(request, HttpResponse.BodyHandlers.ofByteArray()));
        for (var call : calls.toList()) {
            System.out.println(call.get().version() + " " + Arrays.equals(call.get().body(), upload));
        }
    }
}
